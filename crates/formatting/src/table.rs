//! Sets figures in columns for the terminal.

/// Aligns the first `name_columns` columns to the left, and the figures after them to the right.
/// Without rows the result is empty, with no header either.
pub fn table<const N: usize>(
    header: [&str; N],
    name_columns: usize,
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let mut lines = vec![Vec::from(header.map(str::to_owned))];
    lines.extend(rows.map(Vec::from));
    grid(&lines, name_columns)
}

/// Does what `table` does, for rows whose length is known only at run time. They must all be
/// equally long, and the first is the header.
pub fn grid(rows: &[Vec<String>], name_columns: usize) -> String {
    if rows.len() <= 1 {
        return String::new();
    }
    let mut widths = vec![0; rows[0].len()];
    for row in rows {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.chars().count().max(*width);
        }
    }

    let mut text = String::new();
    for row in rows {
        let mut cells = Vec::new();
        for (column, (cell, &width)) in row.iter().zip(&widths).enumerate() {
            if column < name_columns {
                cells.push(format!("{cell:<width$}"));
            } else {
                cells.push(format!("{cell:>width$}"));
            }
        }
        text += &cells.join("  ");
        text.push('\n');
    }
    text + "\n"
}
