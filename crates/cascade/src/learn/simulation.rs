//! Streams of decisions from judges whose true loss is known, through the rules that a server uses.

use fastrand::Rng;

use super::evidence::Trial;
use super::standing::Standing;
use crate::gate::Bar;

const STREAMS: u64 = 1000;
const DECISIONS: usize = 3000;
const BUDGET: f64 = 0.02;
const FIXED_THRESHOLD: f64 = 0.9;

/// Its doubt `u` is uniform. It claims the probability `1 - claimed * u³`, and is wrong with `floor + slope * u³`.
#[derive(Clone, Copy)]
struct Judge {
    claimed: f64,
    floor: f64,
    slope: f64,
}

const GOOD: Judge = Judge { claimed: 0.4, floor: 0.0, slope: 0.4 };
const USELESS: Judge = Judge { claimed: 0.5, floor: 0.5, slope: 0.0 };
const OVERCONFIDENT: Judge = Judge { claimed: 0.01, floor: 0.04, slope: 0.4 };

impl Judge {
    fn answer(self, rng: &mut Rng) -> Trial {
        let doubt = rng.f64().powi(3);
        Trial { probability: 1.0 - self.claimed * doubt, is_right: rng.f64() >= self.floor + self.slope * doubt }
    }

    fn true_loss(self, threshold: f64) -> f64 {
        let kept = ((1.0 - threshold) / self.claimed).clamp(0.0, 1.0).cbrt();
        self.floor * kept + self.slope * kept.powi(4) / 4.0
    }

    /// Once half the labels have changed.
    fn drifted(self) -> Self {
        Self { floor: 0.5 + self.floor / 2.0, slope: self.slope / 2.0, ..self }
    }
}

struct Stream {
    rng: Rng,
    standing: Standing,
    sample: Vec<Trial>,
    /// That of the last decision.
    bar: Option<Bar>,
}

impl Stream {
    fn new(seed: u64) -> Self {
        Self { rng: Rng::with_seed(seed), standing: Standing::default(), sample: Vec::new(), bar: None }
    }

    /// Returns whether the answer was kept, and whether it was right.
    fn decide(&mut self, judge: Judge) -> (bool, bool) {
        self.standing.decisions += 1;
        self.bar = self.standing.bar(BUDGET);
        let (is_sampled, trial) = (self.rng.f64() < self.standing.sample_rate(BUDGET), judge.answer(&mut self.rng));
        let is_kept = self.bar.unwrap_or(Bar::Fixed(FIXED_THRESHOLD)).keeps(trial.probability);
        if is_sampled {
            self.sample.push(trial);
            if self.standing.observe(BUDGET, is_kept, Some(trial)) {
                self.sample.clear();
            } else if self.standing.is_look_due() {
                self.standing.look(&self.sample, self.sample.len());
            }
        }
        (is_kept, trial.is_right)
    }

    fn certified(&self) -> Option<f64> {
        self.bar.and_then(|bar| if let Bar::Certified(threshold) = bar { Some(threshold) } else { None })
    }
}

#[test]
fn the_certified_loss_is_exceeded_in_at_most_one_stream_in_twenty() {
    for (name, judge) in [("good", GOOD), ("useless", USELESS), ("overconfident", OVERCONFIDENT)] {
        let (mut over_in_all, mut over_at_the_end, mut kept) = (0, 0, 0.0);
        for seed in 0..STREAMS {
            let (mut stream, mut certified, mut lost) = (Stream::new(seed), 0.0, 0.0);
            for _ in 0..DECISIONS {
                let (is_kept, is_right) = stream.decide(judge);
                kept += f64::from(is_kept) / (STREAMS as f64 * DECISIONS as f64);
                certified += f64::from(stream.certified().is_some());
                lost += f64::from(stream.certified().is_some() && is_kept && !is_right);
            }
            over_in_all += u64::from(lost > BUDGET * certified);
            over_at_the_end += u64::from(stream.certified().is_some_and(|last| judge.true_loss(last) > BUDGET));
        }
        println!("{name}: over in {over_in_all} streams, last certificate in {over_at_the_end}; kept {kept:.2}");
        assert!(over_in_all.max(over_at_the_end) <= STREAMS / 20, "{name}");
        assert!(name != "good" || kept >= 0.5);
    }
}

#[test]
fn a_change_of_half_the_labels_withdraws_the_certificate_within_500_decisions() {
    let delay = |seed| {
        let mut stream = Stream::new(seed);
        (0..2 * DECISIONS).for_each(|_| _ = stream.decide(GOOD));
        assert!(stream.certified().is_some(), "a false alarm in stream {seed}");
        (1..).find(|_| (stream.decide(GOOD.drifted()), stream.certified()).1.is_none()).unwrap()
    };
    let mut delays: Vec<usize> = (0..STREAMS).map(delay).collect();
    delays.sort_unstable();
    println!(
        "withdrawn after {} decisions in the median, and {} at most",
        delays[delays.len() / 2],
        delays[delays.len() - 1]
    );
    assert!(delays[delays.len() - 1] <= 500);
}

#[test]
fn a_bad_judge_on_probation_is_caught_within_tens_of_decisions() {
    let sure_and_wrong = Judge { claimed: 0.01, ..USELESS };
    for seed in 0..STREAMS {
        let mut stream = Stream::new(seed);
        let kept = (0..150).filter(|_| stream.decide(sure_and_wrong).0).count();
        assert!((5..50).contains(&kept), "{kept}");
    }
}

#[test]
fn traffic_under_a_loose_budget_does_not_hide_the_excess_over_a_tight_one() {
    let mut standing = Standing::default();
    standing.look(&[Trial { probability: 1.0, is_right: true }; 1000], 1000);
    let trial = |n: usize| Some(Trial { probability: 1.0, is_right: n % 33 != 32 });
    assert!((0..3000).any(|n| standing.observe([0.006, 0.05][n % 2], true, trial(n))));
}
