//! Wherever its tables are, a model gives the same results, and a table that fails harms only who needed it.

use std::fs::{self, File};
use std::num::NonZeroUsize;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use reflexd_compute::{Backend, Cpu, InstructionSet};
use reflexd_cuda::Cuda;
use reflexd_engine::{Ending, Update};
use reflexd_model::Placement::{Device, File as InFile, Host};
use reflexd_model::{Checkpoint, ModelOptions, Quantization, TableOptions};
use reflexd_step::Request;
use serde_json::{Value, json};

use crate::support::{
    Expected, InProcess, Server, bits, copy_of, driver, edit_json, failure, options, scoring,
    serve, tiny,
};

const TABLE: &str = "model.layers.3.attn.m_proj.weight";
const ROW_BYTES: u64 = 24;

fn cpu() -> Cpu {
    Cpu::new(NonZeroUsize::new(2).unwrap(), InstructionSet::best()).unwrap()
}

fn gpu() -> Cuda {
    Cuda::new(&driver().gpu(0).unwrap()).unwrap()
}

fn run(ids: Range<u32>, reply: usize) -> Request {
    scoring(&ids.collect::<Vec<_>>(), reply)
}

/// A long prompt of distinct tokens, streams that outgrow the pages, and clients that leave in prefill and in decode.
fn crowd(backend: impl Backend, architecture: &str, options: ModelOptions) -> impl PartialEq {
    let mut engine = InProcess::new(backend, architecture, options);
    let requests = [
        (run(5..415, 3), 99),
        (run(9..40, 40), 99),
        (run(60..90, 40), 6),
        (run(99..420, 1), 1),
        (run(1..30, 40), 99),
    ];
    let clients = requests.map(|(request, patience)| engine.submit(&request, patience));
    let later = engine.run(&[run(200..330, 38)]);
    let updates = clients.map(|client| client.try_iter().collect::<Vec<_>>());
    assert_eq!(
        updates
            .iter()
            .filter(|updates| updates.last() == Some(&Update::Ended(Ending::Cancelled)))
            .count(),
        2
    );
    let (later_updates, computed) = later;
    let later_bits = bits(later_updates);
    assert_eq!(later_bits.len(), 38);
    (updates.map(bits), later_bits, computed)
}

fn assert_alike<B: Backend>(backend: fn() -> B, architecture: &str, options: ModelOptions) {
    let run = |tables| crowd(backend(), architecture, ModelOptions { tables, ..options });
    let on_device = run(Device.into());
    for tables in [
        Host.into(),
        InFile.into(),
        TableOptions {
            prefetch: false,
            ..InFile.into()
        },
    ] {
        assert!(
            run(tables) == on_device,
            "{architecture} differs with {tables:?}"
        );
    }
}

#[test]
fn placements_have_the_same_bits_on_the_cpu() {
    for architecture in ["memory", "gemma4", "mistral"] {
        assert_alike(cpu, architecture, options(100, 64));
        assert_alike(
            cpu,
            architecture,
            ModelOptions {
                quantization: Quantization::Q4_0,
                ..options(13, 64)
            },
        );
    }
}

/// A step of so many tokens goes through the ring.
const LARGE_STEP: usize = 300;

#[test]
fn placements_of_gemmas_tables_have_the_same_bits_on_the_gpu() {
    assert_alike(gpu, "gemma4", options(13, LARGE_STEP));
}

#[test]
fn placements_of_other_tables_have_the_same_bits_on_the_gpu() {
    for architecture in ["memory", "mistral"] {
        assert_alike(gpu, architecture, options(13, LARGE_STEP));
    }
}

#[test]
fn on_the_emulator_the_device_holds_no_table_that_is_placed_elsewhere() {
    let allocated = |tables: &str| {
        let (trace, folder) = (tempfile::NamedTempFile::new().unwrap(), widened());
        let mut command = serve(
            folder.path(),
            &[
                "--device",
                "cuda",
                "--kv-memory",
                "1MiB",
                "--tables",
                tables,
            ],
        );
        command
            .env("LD_LIBRARY_PATH", crate::support::emulator())
            .env("REFLEXD_EMULATOR_TRACE", trace.path());
        let log = Server::start(&mut command).log.clone();
        let trace = fs::read_to_string(trace.path()).unwrap();
        (
            trace
                .lines()
                .filter_map(|call| call.strip_prefix("cuMemAlloc_v2 ")?.parse::<usize>().ok())
                .sum::<usize>(),
            log,
        )
    };
    let (device, log) = allocated("auto");
    assert!(log.contains("(--tables auto chose device)"), "{log}");
    for tables in ["host", "file"] {
        let (elsewhere, log) = allocated(tables);
        assert!(
            device - elsewhere > WIDE_VOCABULARY * (36 + 4 * 12) * 2,
            "{device} against {elsewhere}"
        );
        assert!(log.contains("which saves 16.0 MiB on the GPU"), "{log}");
    }
}

const WIDE_VOCABULARY: usize = 100_000;

/// The tiny Memory Attention model with zeros for weights, and with tables that dwarf a step's rows.
fn widened() -> tempfile::TempDir {
    let folder = copy_of("memory");
    let (path, mut end) = (folder.path().join("model.safetensors"), 0);
    let mut tensors = header(&path).1;
    for tensor in tensors.as_object_mut().unwrap().values_mut() {
        let shape = tensor["shape"]
            .as_array()
            .unwrap()
            .iter()
            .map(|len| len.as_u64().unwrap() as usize);
        let shape: Vec<usize> = shape
            .map(|len| if len == 421 { WIDE_VOCABULARY } else { len })
            .collect();
        let start = end;
        end += 2 * shape.iter().product::<usize>();
        *tensor = json!({"dtype": "BF16", "shape": shape, "data_offsets": [start, end]});
    }
    let text = tensors.to_string();
    fs::write(
        path,
        [&text.len().to_le_bytes(), text.as_bytes(), &vec![0; end]].concat(),
    )
    .unwrap();
    edit_json(
        &folder.path().join("config.json"),
        json!({"vocab_size": WIDE_VOCABULARY}),
    );
    folder
}

/// Where the data begin, and the tensors.
fn header(path: &Path) -> (u64, Value) {
    let bytes = fs::read(path).unwrap();
    let end = 8 + usize::from_le_bytes(*bytes.first_chunk().unwrap());
    (end as u64, serde_json::from_slice(&bytes[8..end]).unwrap())
}

fn offset_of_row(path: &Path, row: u64) -> u64 {
    let (start, tensors) = header(path);
    start + tensors[TABLE]["data_offsets"][0].as_u64().unwrap() + row * ROW_BYTES
}

fn spoil_row(path: &Path, row: u64) {
    File::options()
        .write(true)
        .open(path)
        .unwrap()
        .write_all_at(&[0xff; 2], offset_of_row(path, row))
        .unwrap();
}

fn assert_a_bad_row_fails_its_request_alone<B: Backend>(backend: fn() -> B) {
    let folder = copy_of("memory");
    let path = folder.path().join("model.safetensors");
    let (whole, options) = (
        fs::read(&path).unwrap(),
        ModelOptions {
            tables: InFile.into(),
            ..options(64, 64)
        },
    );
    // The healthy one is scored, so that it has rows and picks behind the other's in the step that fails.
    let healthy = Request {
        score_prompt: true,
        ..run(300..320, 1)
    };
    let engine = || InProcess::new(backend(), folder.path(), options);
    let (mut clean, mut harmed) = (engine(), engine());
    let expected = bits(clean.run(&[run(170..200, 1), healthy.clone()]).0);

    spoil_row(&path, 190);
    let doomed = harmed.submit(&run(170..200, 1), 99);
    assert!(bits(harmed.run(&[healthy]).0) == expected && expected.len() == 20);
    let Some(Update::Ended(Ending::Failed(error))) = doomed.try_iter().last() else {
        panic!("it did not fail")
    };
    assert!(
        error
            .0
            .starts_with(&format!("row 190 of the table {TABLE} holds a NaN")),
        "{error}"
    );

    fs::write(&path, whole).unwrap();
    let retried = harmed.run(&[run(170..200, 1)]);
    assert_eq!(retried.0.last(), Some(&Update::Ended(Ending::Length)));
    assert!(retried == engine().run(&[run(170..200, 1)]));
}

/// Whether a second step survives that its rows are spoilt a while after the first.
fn is_read_ahead(request: &Request, prefetch: bool, pause: Duration) -> bool {
    let folder = copy_of("memory");
    let tables = TableOptions {
        prefetch,
        ..InFile.into()
    };
    let mut engine = InProcess::new(
        cpu(),
        folder.path(),
        ModelOptions {
            tables,
            ..options(64, 64)
        },
    );
    let client = engine.submit(request, 99);
    engine.step();
    std::thread::sleep(pause);
    let path = folder.path().join("model.safetensors");
    File::options()
        .write(true)
        .open(&path)
        .unwrap()
        .set_len(offset_of_row(&path, 0))
        .unwrap();
    engine.step();
    client.try_iter().last() == Some(Update::Ended(Ending::Length))
}

#[test]
fn the_next_chunk_and_a_drawn_token_are_read_before_their_step() {
    for request in [run(100..200, 1), run(100..110, 2)] {
        assert!([10, 100, 5000].into_iter().any(|ms| is_read_ahead(
            &request,
            true,
            Duration::from_millis(ms)
        )));
        assert!(!is_read_ahead(&request, false, Duration::from_millis(10)));
    }
}

#[test]
fn a_bad_row_fails_its_request_alone() {
    assert_a_bad_row_fails_its_request_alone(cpu);
    assert_a_bad_row_fails_its_request_alone(gpu);
}

#[test]
fn a_file_that_is_cut_while_serving_fails_requests_and_leaves_nothing_wrong_in_the_cache() {
    let folder = copy_of("memory");
    let path = folder.path().join("model.safetensors");
    let (whole, server) = (
        fs::read(&path).unwrap(),
        Server::start(&mut serve(folder.path(), &["--tables", "file"])),
    );
    let body = json!({"prompt": Expected::of("memory").tokens, "max_tokens": 5, "temperature": 0, "logprobs": 3});
    File::options()
        .write(true)
        .open(&path)
        .unwrap()
        .set_len(offset_of_row(&path, 0))
        .unwrap();
    let (status, reply) = server.post("/v1/completions", &body);
    assert!(
        status == 500 && reply.to_string().contains("the file has been cut short"),
        "{reply}"
    );

    fs::write(&path, whole).unwrap();
    let reply = server.complete(body.clone());
    assert_eq!(reply["usage"]["prompt_tokens_details"]["cached_tokens"], 0);
    assert_eq!(
        reply["choices"],
        Server::tiny("memory", &[]).complete(body)["choices"]
    );
}

#[test]
fn rows_of_other_weights_that_are_written_over_the_file_are_never_used() {
    let folder = copy_of("memory");
    let path = folder.path().join("model.safetensors");
    let server = Server::start(&mut serve(folder.path(), &["--tables", "file"]));
    let mut other = fs::read(&path).unwrap();
    // The lowest bits of each number, which leaves it finite.
    for byte in other[offset_of_row(&path, 0) as usize..]
        .iter_mut()
        .step_by(2)
    {
        *byte ^= 1;
    }
    fs::write(&path, other).unwrap();
    let (status, reply) = server.post(
        "/v1/completions",
        json!({"prompt": [7, 8, 9], "max_tokens": 1}),
    );
    assert!(
        status == 500 && reply.to_string().contains("has been overwritten"),
        "{reply}"
    );
}

#[test]
fn a_damaged_table_is_refused_at_load_wherever_it_would_go() {
    type Damage = fn(&Path);
    let cases: [(Damage, &str); 3] = [
        (|path| spoil_row(path, 420), "m_proj.weight holds a NaN"),
        (
            |path| {
                File::options()
                    .write(true)
                    .open(path)
                    .unwrap()
                    .set_len(offset_of_row(path, 7))
                    .unwrap()
            },
            "is cut off",
        ),
        (
            |path| {
                edit_json(
                    &path.with_file_name("config.json"),
                    json!({"num_kv_heads": 3}),
                )
            },
            "m_proj.weight has the shape [421, 12]",
        ),
    ];
    for (damage, cause) in cases {
        let folder = copy_of("memory");
        damage(&folder.path().join("model.safetensors"));
        for tables in ["device", "host", "file"] {
            let line = failure(&mut serve(folder.path(), &["--tables", tables]));
            assert!(line.contains(cause), "{line}");
        }
    }
}

#[test]
fn rows_are_fetched_once_in_a_step_and_not_for_cached_tokens() {
    let server = Server::tiny("memory", &["--tables", "file"]);
    let fetched_after = |prompt: &[u32]| {
        server.complete(json!({"prompt": prompt, "max_tokens": 1}));
        ["table_rows", "table_bytes"].map(|name| server.metric(name) as usize)
    };
    let (trunk, row) = (
        [7, 8, 9].repeat(20),
        Checkpoint::open(&tiny("memory")).unwrap().table_bytes() / 421,
    );
    assert_eq!(fetched_after(&trunk), [3, 3 * row]);
    assert_eq!(
        fetched_after(&[&trunk[..], &[50, 51]].concat()),
        [5, 5 * row]
    );
}

#[test]
fn the_wait_for_a_slow_disk_is_counted() {
    let tables = TableOptions {
        placement: InFile,
        prefetch: false,
        read_delay: Duration::from_millis(4),
    };
    fn stall(backend: impl Backend, tables: TableOptions) -> Duration {
        let mut engine = InProcess::new(
            backend,
            "memory",
            ModelOptions {
                tables,
                ..options(4, 64)
            },
        );
        engine.run(&[scoring(&[1, 2, 3], 1)]);
        engine.model().table_metrics().stall()
    }
    assert!(stall(cpu(), tables) >= 5 * tables.read_delay);
    // The emulator runs nothing until the host has done its reading, so its waits are short.
    assert!(stall(gpu(), tables) > Duration::ZERO);
}

#[test]
fn gemma_is_read_in_either_spelling_and_refused_where_that_contradicts_its_weights() {
    let served = |changes: Value| {
        let folder = copy_of("gemma4");
        let path = folder.path().join("config.json");
        let nested: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        fs::write(&path, nested["text_config"].to_string()).unwrap();
        edit_json(&path, changes);
        folder
    };
    let wide = json!({"head_dim": 512});
    let folder = served(
        json!({"global_head_dim": 6, "per_layer_config": {"02": wide, "04": wide}, "rope_parameters": null}),
    );
    let expected = Expected::of("gemma4");
    let reply = Server::start(&mut serve(folder.path(), &[]))
        .complete(json!({"prompt": expected.prompt, "temperature": 0, "max_tokens": 24}));
    assert_eq!(reply["choices"][0]["text"], expected.reply_text);
    for (changes, cause) in [
        (
            json!({"enable_moe_block": true}),
            "`num_experts` cannot be 0",
        ),
        (
            json!({"num_kv_shared_layers": 3}),
            "layer 2 shares keys, and no earlier one is of its kind",
        ),
        (
            json!({"hidden_size_per_layer_input": 16}),
            "embed_tokens_per_layer.weight has the shape [421, 60]",
        ),
    ] {
        assert!(
            failure(&mut serve(served(changes).path(), &[])).contains(cause),
            "{cause}"
        );
    }
}
