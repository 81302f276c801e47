//! Finds changing text and shuffled tools that spoil the cache, and predicts what a fix would save.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use jiff::{SignedDuration, Timestamp};
use reflexd_chat::LOCAL;
use reflexd_formatting::counted;

use crate::Detector;
use crate::divergence::{Divergence, Fault, Place, Scope};
use crate::finding::{Finding, Kind, Tally};
use crate::step::{Prompt, Step};

const REMEMBERED_STEPS: usize = 8;

/// Providers drop a cached prefix after about this long.
const UPSTREAM_LIFETIME: SignedDuration = SignedDuration::from_mins(5);

/// A miss counts if it has this many tokens, and this share of its prompt.
const MIN_TOKENS: f64 = 64.0;
const MIN_SHARE: f64 = 0.1;
const MIN_MISSES: usize = 3;

#[derive(Default)]
pub(crate) struct CacheFaults {
    recent: VecDeque<Earlier>,
    /// Each has the evidence of its first miss.
    misses: BTreeMap<Place, (Tally, String)>,
    lacks_a_discount: bool,
}

struct Earlier {
    id: i64,
    run: i64,
    tier: String,
    salt: String,
    time: Timestamp,
    prompt: Rc<Prompt>,
    input_tokens: f64,
    /// An upstream caches no reply.
    cached_output_tokens: f64,
}

impl Earlier {
    fn of(step: &Step<'_>) -> Self {
        let summary = &step.summary;
        let kept_output = if step.tier() == LOCAL {
            summary.output_tokens
        } else {
            0
        };
        Self {
            id: summary.id(),
            run: step.run.number,
            tier: step.tier().to_owned(),
            salt: step.run.salt.clone(),
            time: summary.time.parse().unwrap_or_default(),
            prompt: Rc::clone(&step.prompt),
            input_tokens: summary.input_tokens as f64,
            cached_output_tokens: kept_output as f64,
        }
    }

    fn shares_a_cache_with(&self, other: &Self) -> bool {
        let is_alive =
            self.tier == LOCAL || self.time.duration_since(other.time).abs() <= UPSTREAM_LIFETIME;
        self.tier == other.tier && self.salt == other.salt && is_alive
    }
}

impl CacheFaults {
    /// Returns the faults, and how many tokens would have been cached without them.
    fn compare(&self, step: &Step<'_>, own: &Earlier) -> Option<(Vec<Fault>, f64)> {
        let is_parent = |earlier: &Earlier| Some(earlier.id) == step.summary.parent();
        let mut candidates: Vec<&Earlier> = self.recent.iter().collect();
        candidates.retain(|earlier| earlier.shares_a_cache_with(own));
        if candidates.iter().any(|earlier| is_parent(earlier)) {
            candidates.retain(|earlier| is_parent(earlier));
        }
        let compared = candidates.into_iter().filter_map(|earlier| {
            let scope = if earlier.run == own.run {
                Scope::Whole
            } else {
                Scope::Opening
            };
            Some((
                earlier,
                Divergence::between(&earlier.prompt, &step.prompt, scope)?,
            ))
        });
        let (earlier, divergence) = compared.max_by_key(|(_, each)| each.shared_bytes)?;

        let tokens = match (divergence.is_whole, is_parent(earlier)) {
            (true, true) => earlier.input_tokens + earlier.cached_output_tokens,
            (true, false) => earlier.input_tokens,
            (false, _) => step.tokens(divergence.shared_bytes),
        };
        Some((divergence.faults, tokens.min(own.input_tokens)))
    }

    fn count_misses(&mut self, step: &Step<'_>, faults: Vec<Fault>, cacheable: f64) {
        let cached = step.summary.cached_tokens as f64;
        // An upstream that caches nothing does not show where the tools stand. They mostly lead.
        let is_blind = step.tier() != LOCAL && cached == 0.0;
        let mut places = Vec::new();
        for fault in faults {
            let mut before = fault.bytes_before;
            if is_blind && fault.place == Place::SystemText {
                before += step.prompt.tool_bytes();
            }
            // What comes before the fault was missed for another reason, such as a cold cache.
            let missed = cacheable - cached.max(step.tokens(before));
            let is_large = missed >= MIN_TOKENS.max(MIN_SHARE * step.summary.input_tokens as f64);
            if !is_large || places.contains(&fault.place) {
                continue;
            }
            places.push(fault.place.clone());
            let prices = step.summary.token_prices;
            self.lacks_a_discount |=
                prices.is_some_and(|(fresh, cached)| fresh > 0.0 && cached == fresh);
            let first = || (Tally::default(), fault.evidence);
            let (tally, _) = self.misses.entry(fault.place).or_insert_with(first);
            tally.add(&step.run.run, step.missed(missed));
        }
    }
}

impl Detector for CacheFaults {
    fn observe(&mut self, step: &Step<'_>) {
        let own = Earlier::of(step);
        if let Some((faults, cacheable)) = self.compare(step, &own) {
            self.count_misses(step, faults, cacheable);
        }
        if self.recent.len() == REMEMBERED_STEPS {
            self.recent.pop_front();
        }
        self.recent.push_back(own);
    }

    fn findings(&self) -> Vec<Finding> {
        let mut findings = Vec::new();
        for (place, (tally, example)) in &self.misses {
            if tally.count < MIN_MISSES {
                continue;
            }
            let changing = |text: &str| (Kind::ChangingText, format!("Changing text in {text}"));
            let (kind, subject) = match place {
                Place::ToolOrder => (Kind::ShuffledTools, "A shuffled list of tools".to_owned()),
                Place::Tool(name) => changing(&format!("the tool `{name}`")),
                Place::SystemText => changing("the system prompt"),
                Place::Message(role) => changing(&format!("a message from the {role}")),
            };
            let requests = counted(tally.count, "request");
            let mut evidence =
                format!("{requests} missed the cache from there on. In the first, {example}.");
            if self.lacks_a_discount {
                evidence +=
                    " Their upstream has no lower `cached_input` price, so no dollars are counted.";
            }
            findings.push(tally.finding(kind, format!("{subject} spoils the cache."), evidence));
        }
        findings
    }
}
