//! Choosing a device, and what `serve` and `doctor` say when the emulated GPU cannot be used.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;

use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::assertions::assert_contains;
use crate::support::{
    Server, binary, binary_at, copy_of, edit_json, emulator, eventually, failure, serve, tiny,
};

/// A command that serves the tiny Llama on this device, with the emulator as its CUDA driver.
fn on(device: &str) -> Command {
    let mut command = serve(tiny("llama"), &["--device", device]);
    command.env("LD_LIBRARY_PATH", emulator());
    command
}

fn doctor(variables: &[(&str, &str)]) -> String {
    let output = binary()
        .arg("doctor")
        .env("LD_LIBRARY_PATH", emulator())
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn assert_says(text: &str, parts: &[&str]) {
    for part in parts {
        assert_contains(text, part);
    }
}

#[test]
fn auto_takes_a_usable_gpu_and_sizes_the_cache_from_its_memory() {
    let log = |memory: &str| {
        let server = Server::start(on("auto").env("REFLEXD_EMULATOR_MEMORY_MIB", memory));
        server.log.clone()
    };

    assert_says(
        &log("1024"),
        &[
            "on cuda:0 (Emulated device, not a GPU, sm_86",
            "KV cache up to 48",
        ],
    );
    assert_says(
        &doctor(&[("REFLEXD_EMULATOR_DRIVER", "12020")]),
        &["libcublas.so.12", "auto takes cuda:0"],
    );
    assert_says(&log("4096"), &["KV cache up to 3.2 GiB"]);
    assert_says(
        &doctor(&[]),
        &[
            "kernels",
            "CUDA 13.0",
            "cuda:1",
            "free of 4.0 GiB",
            "13.0.0 (",
            "auto takes cuda:0",
        ],
    );
}

#[test]
fn an_unusable_gpu_is_explained_and_only_auto_falls_back() {
    let cases = [
        (
            ("CUDA_VISIBLE_DEVICES", ""),
            "no CUDA-capable device",
            "CUDA_VISIBLE_DEVICES",
        ),
        (
            ("REFLEXD_EMULATOR_DRIVER", "11080"),
            "driver is too old (CUDA 11.8)",
            "driver 535 or later",
        ),
        (
            ("REFLEXD_EMULATOR_CAPABILITY", "75"),
            "sm_75",
            "needs sm_80",
        ),
        (
            ("REFLEXD_EMULATOR_MEMORY_MIB", "50"),
            "memory is full",
            "nvidia-smi",
        ),
        (
            ("REFLEXD_EMULATOR_MEMORY_MIB", "400"),
            "memory is full",
            "nvidia-smi",
        ),
        (
            ("REFLEXD_EMULATOR_BREAK", "expand_bf16"),
            "a trial product",
            "update cuBLAS",
        ),
    ];
    for (variable, problem, cure) in cases {
        assert_says(
            &failure(on("cuda").envs([variable])),
            &["cannot use cuda:0", problem, cure],
        );

        let log = Server::start(on("auto").envs([variable])).log.clone();
        assert_says(
            log.lines().next().unwrap(),
            &["not using a GPU", problem, cure],
        );
        assert_says(&log, &["on the CPU"]);
        assert_says(&doctor(&[variable]), &[problem, cure, "auto takes cpu"]);
    }
    assert_says(&failure(&mut on("cuda:2")), &["there is no GPU cuda:2"]);

    // With a real driver here, this hides its GPUs. Without one, it is the driver that is missed.
    let mut command = on("cuda");
    command
        .env_remove("LD_LIBRARY_PATH")
        .env("CUDA_VISIBLE_DEVICES", "");
    assert_contains(&failure(&mut command), "NVIDIA driver");
}

#[test]
fn the_emulators_cublas_is_found_in_a_toolkit_or_among_python_packages() {
    let folder = TempDir::new().unwrap();
    let place = |subfolder: &str, library: &str| {
        let subfolder = folder.path().join(subfolder);
        fs::create_dir_all(&subfolder).unwrap();
        symlink(emulator().join(library), subfolder.join(library)).unwrap();
    };

    place("driver", "libcuda.so");
    place("toolkit/lib64", "libcublas.so.13");
    place("packages/nvidia/cu13/lib", "libcublas.so.13");

    let path_of = |name| folder.path().join(name).display().to_string();
    let driver = path_of("driver");
    let toolkit = path_of("toolkit");
    let packages = path_of("packages");

    // This stands for a Python that reports where its packages are.
    let python = folder.path().join("packages/python3");
    fs::write(&python, format!("#!/bin/sh\necho\necho '{packages}'\n")).unwrap();
    fs::set_permissions(&python, fs::Permissions::from_mode(0o755)).unwrap();

    let with_driver_and = |name, value| doctor(&[("LD_LIBRARY_PATH", &driver), (name, value)]);
    assert_says(
        &with_driver_and("CUDA_HOME", &toolkit),
        &["toolkit/lib64/libcublas.so.13", "auto takes cuda:0"],
    );
    assert_says(
        &with_driver_and("PATH", &packages),
        &["nvidia/cu13/lib/libcublas.so.13", "auto takes cuda:0"],
    );
    assert_says(
        &with_driver_and("PATH", &driver),
        &["`pip install nvidia-cublas`", "auto takes cpu"],
    );

    // The wheel puts the program beside its packages, whichever Python is on the path.
    place(
        "venv/lib/python3.12/site-packages/nvidia/cublas/lib",
        "libcublas.so.12",
    );
    fs::create_dir(path_of("venv/bin")).unwrap();
    let installed = path_of("venv/bin/reflexd");
    fs::copy(env!("CARGO_BIN_EXE_reflexd"), &installed).unwrap();
    let mut command = binary_at(&installed);
    command.arg("doctor").env("LD_LIBRARY_PATH", &driver);
    // A process that another test forks can keep the copy open for a moment.
    let mut output = None;
    eventually("the copy can be run", || {
        output = command.output().ok();
        output.is_some()
    });
    let report = String::from_utf8(output.unwrap().stdout).unwrap();
    assert_says(
        &report,
        &[
            "site-packages/nvidia/cublas/lib/libcublas.so.12",
            "auto takes cuda:0",
        ],
    );

    // cuBLAS 13 is at hand, and this driver cannot run it.
    let report = doctor(&[
        ("REFLEXD_EMULATOR_DRIVER", "12040"),
        ("LD_LIBRARY_PATH", &driver),
        ("CUDA_HOME", &toolkit),
        ("PATH", &driver),
    ]);
    assert_contains(&report, "`pip install nvidia-cublas-cu12`");
}

#[test]
fn what_does_not_fit_on_the_gpu_is_refused_even_by_auto() {
    assert_says(
        &failure(on("auto").env("REFLEXD_EMULATOR_MEMORY_MIB", "482")),
        &["too little GPU memory", "--device cpu"],
    );
    assert_says(
        &failure(on("cuda").args(["--kv-memory", "5GiB"])),
        &["too little GPU memory: --kv-memory is 5.0 GiB"],
    );

    let folder = llama_with_heads_of(514);
    let mut command = serve(folder.path(), &["--device", "cuda"]);
    assert_says(
        &failure(command.env("LD_LIBRARY_PATH", emulator())),
        &["heads of up to 512", "--device cpu"],
    );
}

/// The tiny Llama with another head size, and with zeros for weights of the shapes that follow.
fn llama_with_heads_of(size: usize) -> TempDir {
    let folder = copy_of("llama");
    edit_json(
        &folder.path().join("config.json"),
        json!({"head_dim": size}),
    );

    let path = folder.path().join("model.safetensors");
    let original = fs::read(&path).unwrap();
    let header_bytes = usize::from_le_bytes(original[..8].try_into().unwrap());
    let mut header: Map<String, Value> =
        serde_json::from_slice(&original[8..][..header_bytes]).unwrap();
    header.remove("__metadata__");
    let mut end = 0;
    for (name, tensor) in &mut header {
        if name.contains("q_proj") {
            tensor["shape"][0] = json!(6 * size);
        } else if name.contains("k_proj") || name.contains("v_proj") {
            tensor["shape"][0] = json!(2 * size);
        } else if name.ends_with("o_proj.weight") {
            tensor["shape"][1] = json!(6 * size);
        }
        let shape: Vec<usize> = serde_json::from_value(tensor["shape"].clone()).unwrap();
        let start = end;
        end += 2 * shape.iter().product::<usize>();
        tensor["data_offsets"] = json!([start, end]);
    }
    let header = serde_json::to_vec(&header).unwrap();
    let contents = [&header.len().to_le_bytes(), &header[..], &vec![0; end]];
    fs::write(path, contents.concat()).unwrap();
    folder
}
