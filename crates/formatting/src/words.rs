//! Writes numbers and lists as they stand in a sentence.

/// Rounds to three significant digits, or to a whole number if that has more.
pub fn rounded(value: f64) -> String {
    if value == 0.0 {
        return format!("{value:.0}");
    }
    let exponent = value.abs().log10().floor();
    let decimals = (2.0 - exponent).clamp(0.0, 10.0) as usize;
    format!("{value:.decimals$}")
}

/// Sets commas between the thousands of a number.
pub fn with_commas(number: &str) -> String {
    let digits = number.bytes().take_while(u8::is_ascii_digit).count();
    let mut text = String::new();
    for (index, character) in number.chars().enumerate() {
        if (1..digits).contains(&index) && (digits - index).is_multiple_of(3) {
            text.push(',');
        }
        text.push(character);
    }
    text
}

/// A share is never rounded to none or to all, since either would be a stronger claim.
pub fn percent(share: f64) -> String {
    let number = format!("{:.1}", 100.0 * share);
    match number.trim_end_matches(".0") {
        "0" if share > 0.0 => "under 0.1%".into(),
        "100" if share < 1.0 => "over 99.9%".into(),
        number => format!("{number}%"),
    }
}

pub fn dollars(usd: f64) -> String {
    // An amount that rounds to zero gets no sign.
    let sign = if usd <= -0.00005 { "-" } else { "" };
    format!("{sign}${:.4}", usd.abs())
}

pub fn dollars_if_known(usd: Option<f64>) -> String {
    usd.map_or("unknown".into(), dollars)
}

/// As in `1 row` and `1,200 rows`.
pub fn counted(count: usize, noun: &str) -> String {
    let ending = if count == 1 { "" } else { "s" };
    format!("{} {noun}{ending}", with_commas(&count.to_string()))
}

/// As in `a, b and c`.
pub fn listed(items: impl IntoIterator<Item = String>) -> String {
    let mut items: Vec<String> = items.into_iter().collect();
    let last = items.pop().unwrap_or_default();
    if items.is_empty() {
        return last;
    }
    format!("{} and {last}", items.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_is_not_rounded_to_none_or_all() {
        assert_eq!(
            [0.0, 0.0004, 0.006, 0.1, 0.9996, 1.0].map(percent),
            ["0%", "under 0.1%", "0.6%", "10%", "over 99.9%", "100%"]
        );
    }

    #[test]
    fn only_whole_thousands_get_commas() {
        assert_eq!(
            ["999", "1000", "1234567.8912", "0.00012"].map(with_commas),
            ["999", "1,000", "1,234,567.8912", "0.00012"]
        );
    }
}
