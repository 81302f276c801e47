use serde_json::json;

use super::{Renderer, Template};
use crate::Role::{Assistant, System, User};
use crate::{Call, Conversation, Message, Tool};

/// Shows any role anywhere, and ignores tools.
const LENIENT: &str = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}";

/// Knows only users and assistants, in turn.
const STRICT: &str = "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('no') }}\
                      {% endif %}[{{ m.role }}:{{ m.content }}]{% endfor %}";

fn render(source: &str, conversation: &Conversation) -> String {
    let renderer = Renderer::new(Template::new(source, std::iter::empty()).unwrap(), source);
    renderer
        .render(conversation, |text| text.replace("<end>", "<e|nd>"))
        .unwrap()
}

fn of(messages: impl IntoIterator<Item = Message>) -> Conversation {
    Conversation {
        messages: messages.into_iter().collect(),
        ..Conversation::default()
    }
}

fn calling(arguments: &str) -> Message {
    Message {
        calls: vec![Call {
            id: "1".into(),
            name: "f".into(),
            arguments: arguments.into(),
        }],
        ..Message::new(Assistant, "")
    }
}

#[test]
fn the_billing_header_is_dropped() {
    for system in [
        "x-anthropic-billing-header: cc_version=2.1.a; cch=1f2e3;\nBe; x=1;",
        "x-anthropic-billing-header: cch=0; Be; x=1;",
    ] {
        assert_eq!(
            render(LENIENT, &of([Message::new(System, system)])),
            "[system:Be; x=1;]"
        );
    }
}

#[test]
fn only_leading_system_messages_are_merged_and_later_ones_stay_in_place() {
    let conversation = of([
        (System, "a"),
        (System, "b"),
        (User, "c"),
        (System, "d"),
        (System, "e"),
    ]
    .map(|(role, text)| Message::new(role, text)));
    assert_eq!(
        render(LENIENT, &conversation),
        "[system:a\n\nb][user:c][system:d][system:e]"
    );
    assert_eq!(
        render(STRICT, &conversation),
        "[user:a\n\nb\n\nc\n\nd\n\ne]"
    );
}

#[test]
fn calls_are_spelled_one_way_and_broken_ones_as_they_are() {
    let call = |arguments| render(LENIENT, &of([calling(arguments)]));
    assert_eq!(
        call(r#"{"z":1,"a":[2,3]}"#),
        "[assistant:<tool_call>\n{\"name\": \"f\", \"arguments\": {\"z\": 1, \"a\": [2, 3]}}\n</tool_call>]"
    );
    assert_eq!(
        call("{ \"z\" : 1,\n \"a\": [2,  3] }"),
        call(r#"{"z":1,"a":[2,3]}"#)
    );
    assert!(call(r#"{"z": "#).contains("\"arguments\": {\"z\": }"));
}

#[test]
fn results_are_put_in_the_order_of_their_calls() {
    let mut caller = calling("{}");
    caller.calls.push(Call {
        id: "2".into(),
        ..caller.calls[0].clone()
    });
    let [second, first] =
        ["2", "1"].map(|id| Message::tool_result(Some(id), format!("result {id}")));
    let text = render(LENIENT, &of([caller, second, first]));
    assert!(text.find("result 1").unwrap() < text.find("result 2").unwrap());
}

#[test]
fn tools_come_first_in_the_clients_order_and_each_turn_extends_the_last() {
    let parameters =
        json!({"type": "object", "properties": {"z": {}, "<end>": {"description": "<end>"}}});
    let tools = vec![Tool {
        parameters,
        ..Tool::taking_text("f".into(), String::new(), None)
    }];
    let result = |text: &str| Message::tool_result(Some("1"), text.into());
    let first = [Message::new(System, "rules"), Message::new(User, "go")];
    let second = [
        calling("{}"),
        result("r1"),
        result("r2"),
        Message::new(System, "late"),
    ];
    for source in [LENIENT, STRICT] {
        let [before, after] = [first.to_vec(), [&first[..], &second].concat()].map(|messages| {
            render(
                source,
                &Conversation {
                    tools: tools.clone(),
                    ..of(messages)
                },
            )
        });
        assert!(
            after.starts_with(&before) && !after.contains("<end>"),
            "{after}"
        );
        let places = [r#"{"z": {}, "<e|nd>""#, "rules", "r1", "r2", "late"]
            .map(|part| after.find(part).unwrap());
        assert!(places.is_sorted(), "{after}");
    }
}

#[test]
fn switches_reach_the_template_and_the_clients_variables_win() {
    let source = "{{ enable_thinking }} {{ reasoning_effort }} {{ preserve_thinking }} {{ messages | length }}";
    let mut conversation = Conversation {
        thinking: Some(true),
        effort: Some("low".into()),
        ..of([Message::new(User, "")])
    };
    assert_eq!(render(source, &conversation), "True low True 1");
    conversation.template_variables = json!({"enable_thinking": false, "messages": []})
        .as_object()
        .unwrap()
        .clone();
    assert_eq!(render(source, &conversation), "False low True 1");
}
