//! The places where cuBLAS may be. It is not part of the driver.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

const TOOLKIT_VARIABLES: [&str; 3] = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"];
const TOOLKITS: [&str; 2] = ["/usr/local/cuda", "/opt/cuda"];

/// Where `nvidia-cublas` and `nvidia-cublas-cu12` put it in a folder of Python packages.
const WHEEL_FOLDERS: [&str; 2] = ["nvidia/cu13/lib", "nvidia/cublas/lib"];

/// The libraries to try, in order. A bare name is left to the loader, which knows `LD_LIBRARY_PATH`
/// and the system's.
pub(super) fn candidates(majors: &[i32]) -> impl Iterator<Item = PathBuf> {
    let toolkits = TOOLKIT_VARIABLES
        .into_iter()
        .filter_map(env::var_os)
        .map(PathBuf::from)
        .chain(TOOLKITS.map(Into::into));
    let in_toolkits = toolkits.flat_map(|root| ["lib64", "lib"].map(|folder| root.join(folder)));
    // Python is asked only if all else fails.
    let in_wheels = own_environment()
        .into_iter()
        .chain(std::iter::once_with(python_path).flatten())
        .flat_map(|root| WHEEL_FOLDERS.map(|folder| root.join(folder)));
    // A relative folder would let the working directory supply a library.
    let folders = in_toolkits
        .chain(in_wheels)
        .filter(|folder| folder.is_absolute());

    let files = |folder: PathBuf| {
        majors
            .iter()
            .map(move |major| folder.join(format!("libcublas.so.{major}")))
    };
    files(PathBuf::new()).chain(folders.flat_map(files).filter(|file| file.exists()))
}

/// The folders of packages in the Python environment that has this program in its `bin`. With pipx
/// or uv, that is not the environment of the `python3` on the path.
fn own_environment() -> Vec<PathBuf> {
    let program = env::current_exe().unwrap_or_default();
    let Some(root) = program.ancestors().nth(2) else {
        return Vec::new();
    };
    let versions = root.join("lib").read_dir().into_iter().flatten().flatten();
    versions
        .filter(|entry| entry.file_name().to_string_lossy().starts_with("python"))
        .map(|entry| entry.path().join("site-packages"))
        .collect()
}

fn python_path() -> Vec<PathBuf> {
    let listing = Command::new("python3")
        .args(["-c", "import sys; print(*sys.path, sep='\\n')"])
        .stdin(Stdio::null())
        .output()
        .map(|output| output.stdout)
        .unwrap_or_default();
    String::from_utf8_lossy(&listing)
        .lines()
        .map(|line| Path::new(line).to_owned())
        .collect()
}
