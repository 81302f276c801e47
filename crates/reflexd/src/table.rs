//! Sets figures in columns for the terminal.

/// The first `names` columns are set to the left, and the figures after them to the right. Empty without rows.
pub(crate) fn table<const N: usize>(
    header: [&str; N],
    names: usize,
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let rows: Vec<[String; N]> = std::iter::once(header.map(str::to_owned)).chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).fold(0, usize::max));
    let cell = |(column, (text, width)): (usize, (&String, usize))| {
        if column < names { format!("{text:<width$}") } else { format!("{text:>width$}") }
    };
    let line = |row: &[String; N]| row.iter().zip(widths).enumerate().map(cell).collect::<Vec<_>>().join("  ") + "\n";
    if rows.len() == 1 { String::new() } else { rows.iter().map(line).collect::<String>() + "\n" }
}
