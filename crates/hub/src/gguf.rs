//! Chooses a GGUF file among those of a repository, or of its copies in the cache.

use std::fs;
use std::path::{Component, Path, PathBuf};

use reflexd_checkpoint::gguf::parts;

/// Repositories keep GGUF files with these prefixes beside their models, but they are not models.
const ACCESSORIES: [&str; 3] = ["mmproj", "imatrix", "mtp-"];

/// Returns the name of the model that `file` begins, without `.gguf` and the numbers of parts.
fn model_name(file: &str) -> Option<&str> {
    let stem = file.strip_suffix(".gguf")?;
    let base_name = file.rsplit('/').next()?.to_lowercase();
    let is_accessory = ACCESSORIES.iter().any(|start| base_name.starts_with(start));
    let is_inside_repository = Path::new(file)
        .components()
        .all(|part| matches!(part, Component::Normal(_)));
    let parts = parts(file);
    if is_accessory || !is_inside_repository || parts[0] != file {
        return None;
    }

    if parts.len() > 1 {
        Some(&stem[..stem.len() - "-00001-of-00002".len()])
    } else {
        Some(stem)
    }
}

/// The tag must be whole words at the end of the name, in either case.
fn ends_with_tag(name: &str, tag: &str) -> bool {
    match name.to_lowercase().strip_suffix(&tag.to_lowercase()) {
        Some(start) => start.is_empty() || start.ends_with(['-', '.', '_', '/']),
        None => false,
    }
}

/// Returns all parts of the model whose name or file ends with `tag`. If several do, it takes the
/// one with the shortest name.
pub(crate) fn choose(files: &[String], tag: &str) -> Option<Vec<String>> {
    let (_, first_part) = files
        .iter()
        .filter_map(|file| Some((model_name(file)?, file)))
        .filter(|(name, file)| ends_with_tag(name, tag) || ends_with_tag(file, tag))
        .min_by_key(|&(name, _)| (name.len(), name))?;
    Some(parts(first_part))
}

/// Lists the tags that the user could have given, for an error message.
pub(crate) fn tags(files: &[String]) -> Vec<&str> {
    let mut tags = Vec::new();
    for name in files.iter().filter_map(|file| model_name(file)) {
        let separator = name.rfind("-UD-").or(name.rfind(['-', '.', '/']));
        let start = separator.map_or(0, |separator| separator + 1);
        tags.push(&name[start..]);
    }
    tags.sort_unstable();
    tags.dedup();
    tags
}

/// Returns the first part of the newest copy that was downloaded in full.
pub(crate) fn cached(snapshots: &Path, tag: &str) -> Option<PathBuf> {
    fs::read_dir(snapshots)
        .ok()?
        .flatten()
        .filter_map(|entry| whole_copy(&entry.path(), tag))
        .max_by_key(|path| {
            path.symlink_metadata()
                .and_then(|link| link.modified())
                .ok()
        })
}

fn whole_copy(snapshot: &Path, tag: &str) -> Option<PathBuf> {
    let parts = choose(&files_under(snapshot), tag)?;
    let is_whole = parts.iter().all(|part| snapshot.join(part).exists());
    is_whole.then(|| snapshot.join(&parts[0]))
}

fn files_under(folder: &Path) -> Vec<String> {
    let Ok(entries) = fs::read_dir(folder) else {
        return Vec::new();
    };
    let mut files = Vec::new();
    for entry in entries.flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            for file in files_under(&entry.path()) {
                files.push(format!("{name}/{file}"));
            }
        } else {
            files.push(name);
        }
    }
    files
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_tag_finds_the_plainest_model_that_ends_in_it() {
        let files = [
            "README.md",
            "mmproj-F16.gguf",
            "M-UD-Q4_K_M.gguf",
            "M-Q4_K_M.gguf",
            "M-UD-Q6_K_XL.gguf",
            "../M-Q8_0.gguf",
            "BF16/M-BF16-00002-of-00002.gguf",
            "BF16/M-BF16-00001-of-00002.gguf",
        ];
        let files = files.map(str::to_owned);
        let choose = |tag| super::choose(&files, tag).unwrap_or_default();

        assert_eq!(choose("q4_k_m"), ["M-Q4_K_M.gguf"]);
        assert_eq!(choose("UD-Q4_K_M"), ["M-UD-Q4_K_M.gguf"]);
        assert_eq!(choose("M-UD-Q4_K_M.gguf"), ["M-UD-Q4_K_M.gguf"]);
        assert_eq!(
            choose("BF16"),
            [
                "BF16/M-BF16-00001-of-00002.gguf",
                "BF16/M-BF16-00002-of-00002.gguf"
            ]
        );
        for tag in ["F16", "Q6_K", "Q8_0"] {
            assert!(choose(tag).is_empty(), "{tag}");
        }
        assert_eq!(
            super::tags(&files),
            ["BF16", "Q4_K_M", "UD-Q4_K_M", "UD-Q6_K_XL"]
        );
    }
}
