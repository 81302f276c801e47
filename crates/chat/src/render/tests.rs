//! Renders conversations with small templates that each have one trait of the published ones.

use serde_json::json;

use super::{Renderer, Template};
use crate::conversation::Role::{Assistant, System, User};
use crate::conversation::{Call, Conversation, Message};
use crate::testing::function_tool;

/// This shows any role anywhere, and ignores tools.
const LENIENT: &str = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}";

/// This takes only users and assistants, in turn.
const STRICT: &str = "\
    {% for m in messages %}\
        {% if m.role != ['user', 'assistant'][loop.index0 % 2] %}\
            {{ raise_exception('no') }}\
        {% endif %}\
        [{{ m.role }}:{{ m.content }}]\
    {% endfor %}";

fn renderer(source: &str) -> Renderer {
    let template = Template::new(source, std::iter::empty()).unwrap();
    Renderer::new(template, source)
}

/// `<end>` stands for a control token, and `<e|nd>` for its escaped form.
fn render(source: &str, conversation: &Conversation) -> String {
    let escape = |text: &str| text.replace("<end>", "<e|nd>");
    renderer(source).render(conversation, escape).unwrap()
}

fn conversation_of(messages: impl IntoIterator<Item = Message>) -> Conversation {
    Conversation {
        messages: messages.into_iter().collect(),
        ..Conversation::default()
    }
}

fn call(id: &str, arguments: &str) -> Call {
    Call {
        id: id.into(),
        name: "f".into(),
        arguments: arguments.into(),
    }
}

fn calling(arguments: &str) -> Message {
    Message {
        calls: vec![call("1", arguments)],
        ..Message::new(Assistant, "")
    }
}

fn result(call_id: &str, text: &str) -> Message {
    Message::tool_result(Some(call_id), text.into())
}

#[test]
fn the_billing_header_is_dropped() {
    for system in [
        "x-anthropic-billing-header: cc_version=2.1.a; cch=1f2e3;\nBe; x=1;",
        "x-anthropic-billing-header: cch=0; Be; x=1;",
    ] {
        let conversation = conversation_of([Message::new(System, system)]);
        assert_eq!(render(LENIENT, &conversation), "[system:Be; x=1;]");
    }
}

#[test]
fn only_leading_system_messages_are_merged_and_later_ones_stay_in_place() {
    let conversation = conversation_of([
        Message::new(System, "a"),
        Message::new(System, "b"),
        Message::new(User, "c"),
        Message::new(System, "d"),
        Message::new(System, "e"),
    ]);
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
fn calls_are_written_one_way_and_broken_ones_as_they_are() {
    let render_call = |arguments| render(LENIENT, &conversation_of([calling(arguments)]));
    let minified = render_call(r#"{"z":1,"a":[2,3]}"#);
    assert_eq!(
        minified,
        "[assistant:<tool_call>\n\
         {\"name\": \"f\", \"arguments\": {\"z\": 1, \"a\": [2, 3]}}\n\
         </tool_call>]"
    );
    assert_eq!(render_call("{ \"z\" : 1,\n \"a\": [2,  3] }"), minified);
    assert!(render_call(r#"{"z": "#).contains("\"arguments\": {\"z\": }"));
}

#[test]
fn results_are_put_in_the_order_of_their_calls() {
    let mut caller = calling("{}");
    caller.calls.push(call("2", "{}"));
    let conversation = conversation_of([caller, result("2", "result 2"), result("1", "result 1")]);
    let text = render(LENIENT, &conversation);
    assert!(text.find("result 1").unwrap() < text.find("result 2").unwrap());
}

#[test]
fn tools_come_first_in_the_clients_order_and_each_turn_extends_the_last() {
    let parameters = json!({
        "type": "object",
        "properties": {"z": {}, "<end>": {"description": "<end>"}},
    });
    let first_turn = Conversation {
        tools: vec![function_tool("f", parameters)],
        ..conversation_of([Message::new(System, "rules"), Message::new(User, "go")])
    };
    let mut second_turn = first_turn.clone();
    second_turn.messages.extend([
        calling("{}"),
        result("1", "r1"),
        result("1", "r2"),
        Message::new(System, "late"),
    ]);

    for source in [LENIENT, STRICT] {
        let before = render(source, &first_turn);
        let after = render(source, &second_turn);
        assert!(after.starts_with(&before), "{after}");
        assert!(!after.contains("<end>"), "{after}");
        let parts = [r#"{"z": {}, "<e|nd>""#, "rules", "r1", "r2", "late"];
        let positions = parts.map(|part| after.find(part).unwrap());
        assert!(positions.is_sorted(), "{after}");
    }
}

#[test]
fn switches_reach_the_template_and_the_clients_variables_win() {
    let source = "{{ enable_thinking }} {{ reasoning_effort }} {{ preserve_thinking }} \
                  {{ messages | length }}";
    let mut conversation = Conversation {
        thinking: Some(true),
        effort: Some("low".into()),
        ..conversation_of([Message::new(User, "")])
    };
    assert_eq!(render(source, &conversation), "True low True 1");

    let variables = &mut conversation.template_variables;
    variables.insert("enable_thinking".into(), json!(false));
    variables.insert("messages".into(), json!([]));
    assert_eq!(render(source, &conversation), "False low True 1");
}
