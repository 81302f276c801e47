//! Finds calls that repeat or always fail, and results that are too long.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;

use reflexd_chat::{Message, Role, ToolCall, reports_failure};
use reflexd_experience::RunSummary;
use reflexd_formatting::{counted, with_commas};

use crate::Detector;
use crate::finding::{Finding, Kind, Stake, Tally, excerpt};
use crate::step::Step;

const MIN_REPEATS: usize = 3;

/// After a tool with such a word in its name, it is right to run a test or read a file again.
const CHANGING_WORDS: [&str; 10] = [
    "edit", "write", "patch", "replace", "create", "update", "delete", "bash", "shell", "exec",
];

const MIN_FAILURES: usize = 5;
const FAILING_SHARE: f64 = 0.9;

/// A result is outsize beyond this multiple of the median, held within these bytes.
const OUTSIZE_FACTOR: usize = 10;
const OUTSIZE_BYTES: (usize, usize) = (2 << 10, 8 << 10);

#[derive(Default)]
pub(crate) struct Calls {
    tools: BTreeMap<String, ToolUse>,
    /// The results of the run being read, by their position and their call's id.
    results: BTreeMap<(usize, String), ToolResult>,
    /// The hashes of its calls since the last change, each with its result.
    seen: HashSet<blake3::Hash>,
}

struct ToolResult {
    tool: String,
    bytes: usize,
    /// These have the excerpt that shows it.
    repeat: Option<String>,
    failure: Option<String>,
    /// Its share of the step that first read it, which would not have been needed without it.
    round_trip: Stake,
    first_reading: Stake,
    later_readings: Stake,
}

#[derive(Default)]
struct ToolUse {
    sizes: Vec<Size>,
    repeats: Cases,
    failures: Cases,
}

struct Size {
    run: Rc<str>,
    bytes: usize,
    readings: Stake,
}

#[derive(Default)]
struct Cases {
    tally: Tally,
    example: String,
}

impl Cases {
    fn add(&mut self, run: &RunSummary, stake: Stake, example: String) {
        if self.tally.count == 0 {
            self.example = example;
        }
        self.tally.add(&run.run, stake);
    }
}

impl Calls {
    fn add_result(&mut self, step: &Step<'_>, call: &ToolCall, result: &Message) -> ToolResult {
        let arguments = call.canonical_arguments();
        let mut hasher = blake3::Hasher::new();
        for part in [&call.name, &arguments, &result.text] {
            hasher.update(part.as_bytes()).update(&[0xff]);
        }
        let hash = hasher.finalize();
        let has_failed = reports_failure(&result.text);
        // Two screenshots have the same text.
        let is_repeat = self.seen.contains(&hash) && result.attachments.is_empty();
        if !is_repeat && !has_failed && may_change_things(&call.name) {
            self.seen.clear();
        }
        self.seen.insert(hash);
        ToolResult {
            tool: call.name.clone(),
            bytes: result.text.len(),
            repeat: is_repeat.then(|| excerpt(&arguments)),
            failure: has_failed.then(|| excerpt(&result.text)),
            round_trip: Stake::default(),
            first_reading: step.new_part(result.text.len()),
            later_readings: Stake::default(),
        }
    }

    fn outsize_bytes(&self) -> usize {
        let sizes = self.tools.values().flat_map(|tool| &tool.sizes);
        let mut bytes: Vec<usize> = sizes.map(|size| size.bytes).collect();
        bytes.sort_unstable();
        let median = bytes.get(bytes.len() / 2).copied().unwrap_or_default();
        (OUTSIZE_FACTOR * median).clamp(OUTSIZE_BYTES.0, OUTSIZE_BYTES.1)
    }
}

fn may_change_things(tool: &str) -> bool {
    let name = tool.to_lowercase();
    CHANGING_WORDS.iter().any(|word| name.contains(word))
}

impl Detector for Calls {
    fn observe(&mut self, step: &Step<'_>) {
        let messages = &step.turn.conversation.messages;
        let last_turn = messages
            .iter()
            .rposition(|each| each.role == Role::Assistant);
        let mut calls: HashMap<&str, &ToolCall> = HashMap::new();
        let mut turn = 0;
        for (position, message) in messages.iter().enumerate() {
            if message.role == Role::Assistant {
                calls = message.calls.iter().map(|call| (&*call.id, call)).collect();
                turn = position;
            }
            let Some(&call) = message.tool_call_id.as_deref().and_then(|id| calls.get(id)) else {
                continue;
            };
            let place = (position, call.id.clone());
            if let Some(known) = self.results.get_mut(&place) {
                known.later_readings += step.old_part(message.text.len());
            } else if Some(turn) == last_turn {
                // An earlier result that is new here has only moved, or belongs to another run.
                let mut result = self.add_result(step, call, message);
                result.round_trip = step.whole() * (1.0 / calls.len() as f64);
                self.results.insert(place, result);
            }
        }
    }

    fn end_run(&mut self, run: &RunSummary) {
        self.seen.clear();
        let name: Rc<str> = run.run.as_str().into();
        for result in std::mem::take(&mut self.results).into_values() {
            let tool = self.tools.entry(result.tool).or_default();
            let mut needless = result.round_trip;
            needless += result.later_readings;
            if let Some(example) = result.repeat {
                tool.repeats.add(run, needless, example);
            }
            if let Some(example) = result.failure {
                tool.failures.add(run, needless, example);
            }

            let mut readings = result.first_reading;
            readings += result.later_readings;
            tool.sizes.push(Size {
                run: Rc::clone(&name),
                bytes: result.bytes,
                readings,
            });
        }
    }

    fn findings(&self) -> Vec<Finding> {
        let limit = self.outsize_bytes();
        let mut findings = Vec::new();
        for (name, tool) in &self.tools {
            // A call that always fails is often tried again, which is no second finding.
            findings.extend(tool.failing(name).or_else(|| tool.repeated(name)));
            findings.extend(tool.outsize(name, limit));
        }
        findings
    }
}

impl ToolUse {
    fn calls(&self) -> String {
        counted(self.sizes.len(), "call")
    }

    fn failing(&self, name: &str) -> Option<Finding> {
        let Cases { tally, example } = &self.failures;
        let is_usual = tally.count as f64 >= FAILING_SHARE * self.sizes.len() as f64;
        (is_usual && tally.count >= MIN_FAILURES).then(|| {
            let evidence = format!(
                "{} of {} failed, the first with {example}.",
                tally.count,
                self.calls()
            );
            tally.finding(
                Kind::FailingCalls,
                format!("Calls of `{name}` keep failing."),
                evidence,
            )
        })
    }

    fn repeated(&self, name: &str) -> Option<Finding> {
        let Cases { tally, example } = &self.repeats;
        (tally.count >= MIN_REPEATS).then(|| {
            let evidence = format!(
                "{} of {} had the arguments and the result of an earlier one in their run. \
                 The first had {example}.",
                tally.count,
                self.calls()
            );
            tally.finding(
                Kind::RepeatedCalls,
                format!("Calls of `{name}` repeat."),
                evidence,
            )
        })
    }

    fn outsize(&self, name: &str, limit: usize) -> Option<Finding> {
        let mut tally = Tally::default();
        for size in self.sizes.iter().filter(|size| size.bytes > limit) {
            let excess = (size.bytes - limit) as f64 / size.bytes as f64;
            tally.add(&size.run, size.readings * excess);
        }
        let largest = self.sizes.iter().map(|size| size.bytes).max()?;
        (tally.count > 0).then(|| {
            let evidence = format!(
                "{} of {} gave over {}, and up to {}. Each later step reads them again.",
                tally.count,
                self.calls(),
                counted(limit, "byte"),
                with_commas(&largest.to_string()),
            );
            tally.finding(
                Kind::OutsizeResults,
                format!("Results of `{name}` are outsize."),
                evidence,
            )
        })
    }
}
