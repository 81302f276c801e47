//! Sets figures in columns for the terminal.

/// The first `names` columns are set to the left, and the figures after them to the right. Empty without rows.
pub fn table<const N: usize>(
    header: [&str; N],
    names: usize,
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    grid(
        &std::iter::once(header.map(str::to_owned))
            .chain(rows)
            .map(Vec::from)
            .collect::<Vec<_>>(),
        names,
    )
}

/// The same, of rows of one length, of which the first is the header.
pub fn grid(rows: &[Vec<String>], names: usize) -> String {
    let cell = |(column, text): (usize, &String)| {
        let width = rows
            .iter()
            .map(|row| row[column].chars().count())
            .fold(0, usize::max);
        if column < names {
            format!("{text:<width$}")
        } else {
            format!("{text:>width$}")
        }
    };
    let line = |row: &Vec<String>| {
        row.iter()
            .enumerate()
            .map(cell)
            .collect::<Vec<_>>()
            .join("  ")
            + "\n"
    };
    if rows.len() == 1 {
        String::new()
    } else {
        rows.iter().map(line).collect::<String>() + "\n"
    }
}
