//! Sets out what each loss budget would have done with the answers that were given in shadow.

use reflexd_cascade::{Outlook, OutlookSums};
use reflexd_formatting::{dollars_if_known, table};

const MAX_NAME_CHARACTERS: usize = 32;

/// The result is empty if nothing has run in shadow.
pub fn shadow_summary(outlooks: &[Outlook]) -> String {
    if outlooks.is_empty() {
        return String::new();
    }
    let header = [
        "Key", "Question", "Head", "Budget", "Answers", "Kept", "Loss", "Spent", "Saved",
    ];
    let all = table(header, 4, outlooks.iter().map(|each| row(each, &each.all)));
    let latest = table(
        header,
        4,
        outlooks.iter().map(|each| row(each, &each.latest)),
    );
    format!(
        "\nIn shadow, each budget would have done this, learning included:\n{all}\
         And this with the latest answers, which is what to expect of it now:\n{latest}"
    )
}

fn row(outlook: &Outlook, sums: &OutlookSums) -> [String; 9] {
    let budget = percent(outlook.max_loss);
    [
        or_dash(&outlook.key),
        question(outlook),
        or_dash(&outlook.head),
        outlook.policy.map_or(budget, str::to_owned),
        sums.answers.to_string(),
        percent(sums.kept as f64 / sums.answers.max(1) as f64),
        sums.loss.map_or("unknown".into(), percent),
        dollars_if_known(sums.spent_usd),
        dollars_if_known(sums.saved_usd),
    ]
}

/// A client has chosen the name, so it must not bring control codes to the terminal.
fn question(outlook: &Outlook) -> String {
    match &outlook.question {
        Some(name) => name.escape_debug().take(MAX_NAME_CHARACTERS).collect(),
        None if outlook.head.is_empty() => "(new)".into(),
        None => "(turns)".into(),
    }
}

fn or_dash(text: &str) -> String {
    if text.is_empty() { "-" } else { text }.to_owned()
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}
