//! Which run was best at one figure, and whether its lead is clear.

use reflexd_formatting::{Better, listed};

use super::sentence::{Sentence, quoted};
use crate::report::figures::Figure;
use crate::report::page::noise;
use crate::report::page::runs::Run;
use crate::report::page::units::Unit;

/// A figure that runs are ranked by, and the words for it.
pub(super) struct Contest {
    pub(super) figure: Figure,
    pub(super) unit: Unit,
    pub(super) better: Better,
    /// Follows the winner's name.
    pub(super) won: &'static str,
    /// Follows "too close to call on".
    pub(super) subject: &'static str,
}

pub(super) const fn time_contest(
    figure: Figure,
    unit: Unit,
    won: &'static str,
    subject: &'static str,
) -> Contest {
    Contest {
        figure,
        unit,
        better: Better::Lower,
        won,
        subject,
    }
}

/// Each run's index and value, best first. A figure that some run lacks ranks none.
pub(super) fn best_first(
    values: impl Iterator<Item = Option<f64>>,
    better: Better,
) -> Option<Vec<(usize, f64)>> {
    let values: Vec<f64> = values.collect::<Option<_>>()?;
    let mut ranking: Vec<(usize, f64)> = values.into_iter().enumerate().collect();
    ranking.sort_by(|(_, a), (_, b)| match better {
        Better::Lower => a.total_cmp(b),
        Better::Higher => b.total_cmp(a),
    });
    Some(ranking)
}

impl Contest {
    fn is_close(&self, a: f64, b: f64, run: &Run<'_>) -> bool {
        match self.unit {
            Unit::Share(_) => noise::shares_are_close(a, b, run.count(Figure::Tasks) as f64),
            _ => noise::are_close(a, b),
        }
    }

    pub(super) fn tell(&self, sentence: &mut Sentence, runs: &[&Run<'_>]) {
        let values = runs.iter().map(|run| run.get(self.figure));
        let ranking = best_first(values, self.better).unwrap_or_default();
        let [(first, best), (second, next), ..] = ranking[..] else {
            sentence.say(&format!("not every run has a figure for {}", self.subject));
            return;
        };

        if !self.is_close(best, next, runs[first]) {
            let place = if runs.len() > 2 { "the next, " } else { "" };
            sentence.clause(quoted(runs[first]), self.won);
            sentence.aside(&format!(
                "{} against {} for {place}{}",
                self.unit.format(best),
                self.unit.format(next),
                quoted(runs[second])
            ));
            return;
        }

        let mut leaders = ranking;
        leaders.retain(|&(_, value)| self.is_close(best, value, runs[first]));
        leaders.sort_by_key(|&(index, _)| index);
        let names = listed(leaders.iter().map(|&(index, _)| quoted(runs[index])));
        let verb = if leaders.len() < runs.len() {
            "led, but were"
        } else {
            "were"
        };
        sentence.clause(
            names,
            &format!("{verb} too close to call on {}", self.subject),
        );
        sentence.aside(&listed(
            leaders.iter().map(|&(_, value)| self.unit.format(value)),
        ));
    }
}
