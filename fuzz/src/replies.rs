//! An upstream's reply fails, or becomes events in good order. An input is the data of a stream, an event to a line.

use reflexd_chat::{Conversation, Event};
use reflexd_wire::decisions::{Question, system_one};
use reflexd_wire::upstream::{Api, ReplyDecoder, Turn};
use serde_json::Value;

use crate::events::{PROTOCOLS, assert_encodable, decode};
use crate::paragraphs;

pub(crate) const APIS: [Api; 3] = [Api::Chat, Api::Responses, Api::Messages];

const REQUEST: &str =
    r#"{"messages": [{"role": "user", "content": "a"}], "input": "a", "stream": true}"#;

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    paragraphs(include_str!("../seeds/replies.txt"))
}

pub(crate) fn check(input: &[u8]) -> bool {
    let (text, whole) = (
        String::from_utf8_lossy(input),
        serde_json::from_slice::<Value>(input).unwrap_or_default(),
    );
    let streamed = APIS.map(|api| {
        read(api, |decoder| {
            text.lines()
                .try_for_each(|data| decoder.push(data).map(drop))
        })
    });
    let unstreamed = APIS.map(|api| read(api, |decoder| decoder.push_whole(&whole)));
    system_one::read_usage(&whole);
    let decided =
        system_one::read_answer(&whole, &Question::yes_or_no("Well?")).inspect(|distribution| {
            let probabilities = distribution.probabilities();
            assert!(
                probabilities.iter().all(|p| (0.0..=1.0).contains(p))
                    && (probabilities.iter().sum::<f64>() - 1.0).abs() < 1e-9
            );
        });
    streamed.contains(&true) || unstreamed.contains(&true) || decided.is_ok()
}

fn read(api: Api, feed: impl FnOnce(&mut ReplyDecoder) -> Result<(), String>) -> bool {
    let (conversation, sampling, stop) = (
        &Conversation::default(),
        &Default::default(),
        &["STOP".to_owned()][..],
    );
    let mut decoder = api.decoder(Turn {
        model: None,
        conversation,
        sampling,
        stop,
        max_tokens: None,
        is_chat: true,
    });
    let Ok(mut events) = feed(&mut decoder).and_then(|()| decoder.finish()) else {
        return false;
    };
    assert_calls_are_whole(&events);
    events.push(Event::Usage(decoder.usage().unwrap_or_default()));
    for protocol in &PROTOCOLS[..3] {
        assert_encodable(
            decode(*protocol, REQUEST.as_bytes()).unwrap().encoder,
            &events,
        );
    }
    true
}

/// A harness may run a call as soon as it ends.
fn assert_calls_are_whole(events: &[Event]) {
    let mut open: Option<String> = None;
    for event in events {
        match event {
            Event::CallStarted { .. } => assert_eq!(open.replace(String::new()), None),
            Event::Arguments { text, .. } => open.as_mut().unwrap().push_str(text),
            Event::CallEnded { .. } => assert!(open.take().unwrap().trim().starts_with('{')),
            _ => {}
        }
    }
    assert!(matches!(events.last(), Some(Event::Finished { .. })));
}
