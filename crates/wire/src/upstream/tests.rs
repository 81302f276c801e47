use reflexd_chat::{Call, Conversation, Event, Finish, Message, Reply, Role, Tool, Usage};
use serde_json::{Map, Value, json};

use super::{Api, Concession, Turn};

fn turn<'a>(
    conversation: &'a Conversation,
    sampling: &'a Map<String, Value>,
    stop: &'a [String],
) -> Turn<'a> {
    Turn {
        model: Some("big"),
        conversation,
        sampling,
        stop,
        max_tokens: Some(100),
        is_chat: true,
    }
}

fn read(
    api: Api,
    conversation: &Conversation,
    stop: &[String],
    stream: &[Value],
) -> Result<Vec<Event>, String> {
    let mut decoder = api.decoder(turn(conversation, &Map::new(), stop));
    stream
        .iter()
        .try_for_each(|event| decoder.push(&event.to_string()).map(drop))?;
    Ok([
        decoder.finish()?,
        decoder.usage().map(Event::Usage).into_iter().collect(),
    ]
    .concat())
}

fn read_plain(api: Api, stream: &[Value]) -> Result<Vec<Event>, String> {
    read(api, &Conversation::default(), &[], stream)
}

fn fold(events: Vec<Event>) -> Reply {
    let mut reply = Reply::default();
    events.into_iter().for_each(|event| reply.absorb(event));
    reply
}

fn fragment(index: usize, name: &str, arguments: &str) -> Value {
    let call =
        json!({"index": index, "id": name, "function": {"name": name, "arguments": arguments}});
    json!({"choices": [{"delta": {"tool_calls": [call]}}]})
}

fn end(reason: &str) -> Value {
    json!({"choices": [{"finish_reason": reason}]})
}

#[test]
fn interleaved_calls_come_out_one_after_the_other() {
    let stream = [
        fragment(0, "a", "{\"x\""),
        fragment(1, "b", ""),
        fragment(0, "", ": 1}"),
        end("tool_calls"),
    ];
    let started = |name: &str| Event::CallStarted {
        choice: 0,
        id: name.into(),
        name: name.into(),
    };
    let (arguments, ended) = (
        |text: &str| Event::Arguments {
            choice: 0,
            text: text.into(),
        },
        Event::CallEnded { choice: 0 },
    );
    let finished = Event::Finished {
        choice: 0,
        reason: Finish::Calls,
    };
    assert_eq!(
        read_plain(Api::Chat, &stream).unwrap(),
        [
            started("a"),
            arguments("{\"x\""),
            arguments(": 1}"),
            ended.clone(),
            started("b"),
            arguments("{}"),
            ended,
            finished
        ]
    );
}

#[test]
fn a_call_with_broken_arguments_never_ends() {
    let ending = |reason| read_plain(Api::Chat, &[fragment(0, "a", "{\"x\""), end(reason)]);
    assert!(
        ending("tool_calls")
            .unwrap_err()
            .contains("not a JSON object")
    );
    assert!(
        !ending("length")
            .unwrap()
            .contains(&Event::CallEnded { choice: 0 })
    );
}

#[test]
fn a_stop_string_holds_where_the_upstream_takes_none() {
    let text = |delta| json!({"type": "response.output_text.delta", "delta": delta});
    let stream = [
        text("one ST"),
        text("OP two"),
        json!({"type": "response.completed", "response": {}}),
    ];
    let choice = fold(
        read(
            Api::Responses,
            &Conversation::default(),
            &["STOP".into()],
            &stream,
        )
        .unwrap(),
    )
    .choices
    .remove(0);
    assert_eq!(
        (&*choice.text, choice.finish),
        ("one ", Some(Finish::StopString("STOP".into())))
    );
}

#[test]
fn anthropics_three_counts_of_input_add_up() {
    let usage = json!({"input_tokens": 1, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 300});
    let stream = [
        json!({"type": "message_start", "message": {"usage": usage}}),
        json!({"type": "content_block_delta", "delta": {"type": "thinking_delta", "thinking": "Hm."}}),
        json!({"type": "message_delta", "delta": {"stop_reason": "refusal"}, "usage": {"output_tokens": 7}}),
    ];
    let Reply { choices, usage, .. } = fold(read_plain(Api::Messages, &stream).unwrap());
    assert_eq!(
        (&*choices[0].reasoning, &choices[0].finish),
        ("Hm.", &Some(Finish::Filtered))
    );
    assert_eq!(
        usage,
        Usage {
            prompt_tokens: 321,
            cached_tokens: 20,
            cache_write_tokens: 300,
            generated_tokens: 7,
            reasoning_tokens: 0
        }
    );
}

#[test]
fn an_error_in_the_stream_is_a_failure_in_each_protocol() {
    for (api, event) in [
        (Api::Chat, json!({"error": {"message": "Busy."}})),
        (Api::Responses, json!({"type": "error", "message": "Busy."})),
        (
            Api::Responses,
            json!({"type": "response.failed", "response": {"error": {"message": "Busy."}}}),
        ),
        (
            Api::Messages,
            json!({"type": "error", "error": {"message": "Busy."}}),
        ),
    ] {
        assert_eq!(
            read_plain(api, &[event]),
            Err("reported an error: Busy.".into())
        );
    }
}

#[test]
fn a_name_that_providers_refuse_is_changed_on_the_way_up_and_back() {
    let call = Call {
        id: "id:1".into(),
        name: "maps.visit".into(),
        arguments: "{}".into(),
    };
    let conversation = Conversation {
        tools: vec![Tool {
            name: call.name.clone(),
            description: String::new(),
            parameters: json!({}),
            input_grammar: None,
            is_strict: true,
        }],
        messages: vec![
            Message {
                calls: vec![call],
                ..Message::new(Role::Assistant, "")
            },
            Message::tool_result(None, "Rain".into()),
        ],
        ..Conversation::default()
    };
    let body = Api::Chat
        .request(turn(&conversation, &Map::new(), &[]))
        .unwrap();
    let (name, sent) = (
        body["tools"][0]["function"]["name"].as_str().unwrap(),
        &body["messages"][0]["tool_calls"][0],
    );
    assert!(
        !body.to_string().contains("maps.")
            && !body.to_string().contains("id:")
            && sent["function"]["name"] == name
    );
    assert_eq!(
        [
            &body["messages"][1]["tool_call_id"],
            &body["tools"][0]["function"]["strict"]
        ],
        [&sent["id"], &json!(true)]
    );
    let reply = fold(
        read(
            Api::Chat,
            &conversation,
            &[],
            &[fragment(0, name, "{}"), end("stop")],
        )
        .unwrap(),
    );
    assert_eq!(reply.choices[0].calls[0].name, "maps.visit");
}

#[test]
fn a_refusal_drops_only_the_field_and_the_value_that_it_names() {
    let mut body = json!({"temperature": 0, "top_p": 1, "max_completion_tokens": 5});
    assert_eq!(
        Concession::named_in("Unsupported: 'seed', and 'stopped'.", &body),
        None
    );
    let temperature = Concession::named_in("'temperature' does not support 0", &body).unwrap();
    temperature.apply(&mut body);
    Concession::named_in("Unknown field: max_completion_tokens", &body)
        .unwrap()
        .apply(&mut body);
    assert_eq!(body, json!({"top_p": 1, "max_tokens": 5}));
    body["temperature"] = 1.into();
    temperature.apply(&mut body);
    assert_eq!(body["temperature"], 1);
}

#[test]
fn an_empty_chunk_is_only_a_sign_of_life() {
    let mut decoder = Api::Chat.decoder(turn(&Conversation::default(), &Map::new(), &[]));
    let said = ["", "a"]
        .map(|text| decoder.push(&json!({"choices": [{"delta": {"content": text}}]}).to_string()));
    assert_eq!(said, [Ok(false), Ok(true)]);
}
