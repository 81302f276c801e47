//! API keys: who gets in, what each may see and spend, and what keeps web pages out where there are none.

use std::fs;

use serde_json::{Value, json};

use crate::support::{
    Says, Server, Setup, Upstream, eventually, failure, files_under, one_question, random_prompt,
    serve, tiny, with,
};

const SECRETS: [&str; 3] = ["sk-ana-secret", "sk-ben-secret", "sk-ops-secret"];
const ANA: &str = SECRETS[0];
const BEN: &str = SECRETS[1];
const OPS: &str = SECRETS[2];

/// `for_ana` goes into her table.
fn team(upstream: &Upstream, for_ana: &str) -> Setup {
    Setup::new(&format!(
        "restore = 'always'\nthreshold = 1\noperator_key = {OPS:?}\n{}\n[[keys]]\nname = 'ben'\nkey = {BEN:?}\n\
         [[keys]]\nname = 'ana'\nkey = {ANA:?}\n{for_ana}\n",
        upstream.tier("frontier", "max_output_tokens = 10")
    ))
}

fn cached(server: &Server, key: &str, more: Value) -> u64 {
    let (_, reply) = server.post_as(
        key,
        "/v1/completions",
        with(
            json!({"prompt": random_prompt(1, 100), "max_tokens": 1}),
            more,
        ),
    );
    reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        .as_u64()
        .expect("a reply")
}

#[test]
fn every_route_but_health_and_the_page_needs_a_key_and_metrics_an_operator_s() {
    let server = team(&Upstream::proper(), "").start(&[]);
    let status = |method, path, headers: &[(&str, &str)]| {
        server.send(method, path, headers, "{}").status().as_u16()
    };
    for path in ["/health", "/", "/dashboard/app.js", "/dashboard/style.css"] {
        assert_eq!(status("GET", path, &[]), 200, "{path}");
    }
    let posts = "/v1/chat/completions /v1/completions /v1/responses /v1/messages /v1/messages/count_tokens /v1/systemone \
                 /v1/decisions /v1/feedback /v1/heads/a/pin /v1/heads/a/unpin /v1/heads/a/rollback /tokenize /detokenize";
    let gets = "/metrics /v1/models /v1/models/local /v1/responses/a /v1/heads /v1/journal /dashboard/status /dashboard/savings /nowhere";
    for (method, paths) in [
        ("POST", posts),
        ("GET", gets),
        ("DELETE", "/v1/responses/a /v1/heads/a"),
        ("OPTIONS", posts),
    ] {
        for path in paths.split_whitespace() {
            assert_eq!(
                [
                    status(method, path, &[]),
                    status(method, path, &[("x-api-key", &ANA[1..])])
                ],
                [401; 2],
                "{path}"
            );
            assert_ne!(
                status(
                    method,
                    path,
                    &[("authorization", "Bearer other"), ("x-api-key", ANA)]
                ),
                401,
                "{path}"
            );
        }
    }
    assert_eq!(
        [ANA, OPS].map(|key| status(
            "GET",
            "/metrics",
            &[("authorization", &format!("bearer {key}"))]
        )),
        [403, 200]
    );
    assert_eq!(
        server.post("/v1/messages", "{}").1["error"]["type"],
        "authentication_error"
    );
    assert_eq!(
        server.post("/v1/responses", " ".repeat(20 << 20)).1["error"]["code"],
        "invalid_api_key"
    );
}

#[test]
fn two_keys_share_no_cached_token_in_memory_or_on_disk_and_a_salt_narrows_further() {
    let setup = team(&Upstream::proper(), "");
    let mut server = setup.start(&[]);
    let callers = [(ANA, ""), (BEN, ""), (ANA, "x"), (BEN, "x"), (ANA, "y")];
    let ask = |server: &Server, (key, salt)| cached(server, key, json!({"cache_salt": salt}));
    for caller in callers {
        assert_eq!(
            [ask(&server, caller), ask(&server, caller)],
            [0, 99],
            "{caller:?}"
        );
    }
    let judged = |key| {
        let body = with(one_question("x"), json!({"model": "local"}));
        server.post_ok_as(key, "/v1/systemone", body);
        server.get_as(key, "/v1/journal?limit=1").1["data"][0]["local_cached_tokens"]
            .as_u64()
            .unwrap()
    };
    let [first, again, other] = [ANA, ANA, BEN].map(judged);
    assert!(first == other && again > first, "{first} {again} {other}");

    assert_eq!(server.terminate(), Some(0));
    let server = setup.start(&[]);
    assert_eq!(
        [(OPS, ""), (BEN, "y"), (ANA, "y")].map(|caller| ask(&server, caller)),
        [0, 0, 96]
    );
}

#[test]
fn two_keys_share_no_cached_token_of_an_upstream_that_takes_a_salt() {
    let middle = Server::tiny("llama", &[]);
    let tier = format!(
        "[[upstreams]]\nname = 'middle'\nurl = 'http://{}/v1'",
        middle.address
    );
    let server = Setup::new(&format!("api_key = [{ANA:?}, {BEN:?}]\n{tier}")).start(&[]);
    let hits = |(key, salt)| {
        let turn = json!({"model": "middle", "max_tokens": 1, "cache_salt": salt, "messages": [{"role": "user", "content": "Hi"}]});
        server.post_as(key, "/v1/chat/completions", turn).1["usage"]["prompt_tokens_details"]["cached_tokens"]
            .as_u64()
            .unwrap()
            > 0
    };
    assert_eq!(
        [(ANA, ""), (BEN, ""), (ANA, "x"), (ANA, "")].map(hits),
        [false, false, false, true]
    );
}

#[test]
fn an_upstream_that_refuses_a_salt_is_asked_without_for_every_key() {
    let upstream = Upstream::start(|heard, _| match heard.body.get("cache_salt") {
        Some(_) => Says::error(400, "Unrecognized request argument supplied: cache_salt"),
        None => Says::properly(heard),
    });
    let server = team(&upstream, "").start(&[]);
    let statuses = [ANA, BEN].map(|key| server.post_as(key, "/v1/systemone", one_question("x")).0);
    assert_eq!((statuses, upstream.heard().len()), ([200, 200], 3));
}

#[test]
fn two_keys_share_no_stored_response() {
    let server = team(&Upstream::proper(), "").start(&[]);
    let request = json!({"input": "Hi", "max_output_tokens": 1});
    let id = server.post_as(ANA, "/v1/responses", &request).1["id"].take();
    let path = format!("/v1/responses/{}", id.as_str().unwrap());
    let reach = |key| {
        let (continued, _) = server.post_as(
            key,
            "/v1/responses",
            with(request.clone(), json!({"previous_response_id": id})),
        );
        [
            continued,
            server.get_as(key, &path).0,
            server
                .send("DELETE", &path, &[("x-api-key", key)], "")
                .status()
                .as_u16(),
        ]
    };
    assert_eq!(
        [BEN, OPS, ANA].map(reach),
        [[400, 404, 404], [400, 404, 404], [200; 3]]
    );
}

#[test]
fn two_keys_share_no_draft() {
    let server = team(&Upstream::proper(), "").start(&[]);
    // No token comes twice, so a right guess can only come from an earlier reply.
    let request = json!({"prompt": [7], "max_tokens": 100, "ignore_eos": true, "temperature": 0, "repetition_penalty": 100, "presence_penalty": 2});
    let accepted_after = |key| {
        assert_eq!(server.post_as(key, "/v1/completions", &request).0, 200);
        server.sample(OPS, "reflexd_accepted_tokens_total{model=\"served\"}")
    };
    let [first, other, again] = [ANA, BEN, ANA].map(accepted_after);
    assert!(
        [first, other] == [0.0; 2] && again > 20.0,
        "{first} {other} {again}"
    );
}

#[test]
fn two_keys_share_no_journal_row_and_no_quote_of_a_prompt() {
    let setup = team(&Upstream::proper(), "");
    let server = setup.start(&[]);
    let ids = [ANA, BEN, ANA].map(|key| {
        let reply = server.post_ok_as(key, "/v1/systemone", one_question("x"));
        reply["answers"]["q"]["reflexd"]["id"]
            .as_str()
            .unwrap()
            .to_owned()
    });
    let page = |key, query: &str| server.get_as(key, &format!("/v1/journal{query}")).1;
    let rows = |key, query: &str| {
        page(key, query)["data"]
            .as_array()
            .unwrap()
            .iter()
            .map(|row| row["id"].clone())
            .collect::<Value>()
    };
    assert_eq!(
        [ANA, BEN, OPS].map(|key| rows(key, "")),
        [
            json!([ids[2], ids[0]]),
            json!([ids[1]]),
            json!([ids[2], ids[1], ids[0]])
        ]
    );
    let newest = page(ANA, "?limit=1");
    assert_eq!(
        (
            &newest["has_more"],
            rows(ANA, &format!("?before={}", newest["data"][0]["number"]))
        ),
        (&json!(true), json!([ids[0]]))
    );
    assert_eq!(
        setup
            .journal(&["--jsonl", "--key", "ben"])
            .unwrap()
            .lines()
            .count(),
        1
    );

    let state = "The third time makes it a recurring question.";
    server.post_ok_as(ANA, "/v1/systemone", one_question(state));
    let send_diverging_prompts = |key, more: Value| {
        for hour in [1, 2] {
            let prompt = format!("It is private that at {hour} {}", "we meet. ".repeat(30));
            let body = with(json!({"prompt": prompt, "max_tokens": 1}), more.clone());
            server.post_ok_as(key, "/v1/completions", body);
        }
    };
    let has = |key, text| {
        let status = server.get_ok_as(key, "/dashboard/status");
        let savings = server.get_ok_as(key, "/dashboard/savings?hours=1");
        format!("{status}{savings}").contains(text)
    };

    send_diverging_prompts(ANA, json!({}));
    eventually("the miss is shown", || {
        has(ANA, "diverged") && has(ANA, "What now?")
    });
    assert!(!has(ANA, "private"));
    assert!(has(OPS, "diverged") && !has(OPS, "private") && !has(OPS, "What now?"));
    assert!(!has(BEN, "diverged") && !has(BEN, "\"ana\""));

    send_diverging_prompts(BEN, json!({"cache_salt": "x"}));
    eventually("the salted miss is shown", || has(BEN, "diverged"));
    assert!(!has(BEN, "private"));
}

#[test]
fn a_key_s_rate_and_budget_stop_only_that_key() {
    let upstream = Upstream::proper();
    let server = team(
        &upstream,
        "requests_per_minute = 2\ndaily_budget_usd = 0.015",
    )
    .start(&[]);
    let turn =
        json!({"model": "frontier", "messages": [{"role": "user", "content": "Hi"}]}).to_string();
    let ask = |key| {
        server.send(
            "POST",
            "/v1/chat/completions",
            &[("x-api-key", key)],
            turn.clone(),
        )
    };
    assert_eq!(
        ["chat/completions", "responses"]
            .map(|route| server.post_as(ANA, &format!("/v1/{route}/render"), "{}").0),
        [404, 405]
    );
    let replies = [ANA, ANA, ANA, BEN, BEN, BEN].map(ask);
    assert_eq!(
        (
            replies.each_ref().map(|reply| reply.status().as_u16()),
            upstream.heard().len()
        ),
        ([200, 402, 429, 200, 200, 200], 4)
    );
    assert!(
        (1..=31).contains(
            &replies[2].headers()["retry-after"]
                .to_str()
                .unwrap()
                .parse::<u32>()
                .unwrap()
        )
    );
    assert_eq!(server.get_as(ANA, "/v1/models").0, 200);
}

#[test]
fn no_key_is_in_a_log_a_reply_a_file_or_an_upstream_s_request() {
    let upstream = Upstream::always(Says::error(400, "No."));
    let setup = team(&upstream, "");
    let mut server = Server::start(
        setup
            .command(&["--store-trajectories"])
            .env("REFLEXD_LOG", "debug"),
    );
    let mut seen = String::new();
    for key in SECRETS.into_iter().chain(["sk-wrong-secret"]) {
        seen += &server
            .post_as(key, "/v1/systemone", one_question("x"))
            .1
            .to_string();
        for path in [
            "/metrics",
            "/v1/journal",
            "/dashboard/status",
            &format!("/v1/models?key={key}"),
        ] {
            seen += &server
                .send(
                    "GET",
                    path,
                    &[("authorization", &format!("Bearer {key}"))],
                    "",
                )
                .text()
                .unwrap();
        }
    }
    assert_eq!(server.terminate(), Some(0));
    seen += &server.log;
    seen += &server.stop();

    assert!(!upstream.heard().is_empty());
    for heard in upstream.heard() {
        seen += &heard.head;
        seen += &heard.text;
    }

    let mut files = files_under(setup.state_dir());
    files.retain(|file| !file.ends_with("reflexd.toml"));
    assert!(files.contains(&setup.state_dir().join("ledger.sqlite")));
    for file in files {
        seen += &String::from_utf8_lossy(&fs::read(file).unwrap());
    }

    assert!(seen.contains("key=\"ana\"") && !seen.contains("-secret"));
}

#[test]
fn a_mistake_in_the_keys_is_named_without_quoting_one() {
    for (config, cause) in [
        ("host = '0.0.0.0'", "give --api-key, or --allow-keyless"),
        ("api_key = ''", "--api-key: a key is empty"),
        ("api_key = 'sk-secret é'", "must be ASCII with no spaces"),
        (
            "api_key = ['sk-secret']\noperator_key = 'sk-secret'",
            "is given twice",
        ),
        ("api_key = 12345", "a string or a list of strings"),
        ("api_keys = ['sk-secret']", "did you mean `api_key`?"),
        ("keys = ['sk-secret']", "a named key starts with [[keys]]"),
        ("requests_per_minute = 5", "there are none"),
        ("allowed_host = 'http://gpu:8080'", "is not a host's name"),
        (
            "[[keys]]\nname = 'a'",
            "table 1 of [[keys]]: it needs one of key and key_env",
        ),
        (
            "[[keys]]\nname = 'a'\nkey_env = 'sk-secret'",
            "the variable that key_env names is not set",
        ),
        (
            "[[keys]]\nname = 'a b'\nkey = 'sk-secret'",
            "a name has 1 to 64",
        ),
        (
            "[[keys]]\nname = 'a'\nkey = 'sk-secret'\nport = 1",
            "go above the first table",
        ),
        (
            "[[keys]]\nname = 'a'\nkey = 'sk-secret'\noperater = true",
            "did you mean `operator`?",
        ),
        (
            "[[keys]]\nname = 'a'\nkey = 'sk-secret'\n[[keys]]\nname = 'a'\nkey = 'sk-secret2'",
            "two keys are named a",
        ),
    ] {
        let line = failure(&mut Setup::new(config).command(&[]));
        assert!(
            line.contains(cause) && !line.contains("secret") && !line.contains("12345"),
            "{config}: {line}"
        );
    }
    let server = Server::start(serve(tiny("llama"), &[]).env("REFLEXD_API_KEY", "one,two"));
    assert_eq!(
        ["one", "two", "one,two"].map(|key| server.get_as(key, "/v1/models").0),
        [200, 200, 401]
    );
}

#[test]
fn a_web_page_cannot_use_a_server_without_keys() {
    let upstream = Upstream::proper();
    let server =
        Setup::new(&upstream.tier("frontier", "")).start(&["--allowed-host", "GPU.example"]);
    let (turn, own) = (
        json!({"model": "frontier", "messages": [{"role": "user", "content": "Hi"}]}),
        format!("http://{}", server.address),
    );
    let send = |method, headers: &[(&str, &str)]| {
        let reply = server.send(method, "/v1/chat/completions", headers, turn.to_string());
        assert!(
            reply
                .headers()
                .keys()
                .all(|name| !name.as_str().starts_with("access-control"))
        );
        reply.status().as_u16()
    };
    for (headers, status) in [
        (&[("origin", "http://page.example")][..], 403),
        (&[("origin", "null")], 403),
        (&[("origin", "http://127.0.0.1:1")], 403),
        (&[("sec-fetch-site", "cross-site")], 403),
        (
            &[
                ("host", "page.example"),
                ("origin", "http://page.example"),
                ("sec-fetch-site", "same-origin"),
            ],
            403,
        ),
        (&[("content-type", "text/plain")], 415),
        (
            &[("content-type", "application/x-www-form-urlencoded")],
            415,
        ),
    ] {
        assert_eq!(
            [send("POST", headers), send("OPTIONS", headers)],
            [status; 2],
            "{headers:?}"
        );
    }
    assert_eq!(
        send("POST", &[("content-type", "multipart/form-data")]),
        400
    );
    assert_eq!(upstream.heard().len(), 0);
    for header in [
        ("origin", &*own),
        ("host", "localhost:1"),
        ("host", "[::1]:1"),
        ("host", "gpu.example"),
        ("content-type", "application/json; charset=utf-8"),
    ] {
        assert_eq!(send("POST", &[header]), 200, "{header:?}");
    }
}
