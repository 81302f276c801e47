//! Chooses a GGUF file among those of a repository, or of its copies in the cache.

use std::fs;
use std::path::{Component, Path, PathBuf};

use reflexd_checkpoint::gguf::parts;

use crate::cache::{Cache, files_under};
use crate::listing;

/// Repositories keep GGUF files with these prefixes beside their models, but they are not models.
const ACCESSORIES: [&str; 6] = ["mmproj", "imatrix", "mtp-", "eagle3-", "dflash-", "dspark-"];

/// The file that a tag names.
pub(crate) struct Choice {
    pub(crate) parts: Vec<String>,
    /// The same model's other quantizations.
    pub(crate) others: Vec<Quantization>,
}

pub(crate) struct Quantization {
    pub(crate) tag: String,
    pub(crate) parts: Vec<String>,
}

impl Choice {
    pub(crate) fn new(files: &[String], tag: &str) -> Option<Self> {
        let parts = choose(files, tag)?;
        let mut others = Vec::new();
        for tag in tags(files) {
            if let Some(other) = choose(files, tag)
                && other != parts
                && title(&other[0]) == title(&parts[0])
            {
                others.push(Quantization {
                    tag: tag.to_owned(),
                    parts: other,
                });
            }
        }
        Some(Self { parts, others })
    }
}

/// Splits `owner/name:Q4_K_M` into the id and the tag that names a GGUF file.
pub(crate) fn split_tag(name: &str) -> (&str, Option<&str>) {
    match name.split_once(':') {
        Some((id, tag)) if !tag.is_empty() => (id, Some(tag)),
        _ => (name, None),
    }
}

/// Returns the name of the model that `file` begins, without `.gguf` and the numbers of parts.
fn model_name(file: &str) -> Option<&str> {
    let stem = file.strip_suffix(".gguf")?;
    let base_name = file.rsplit('/').next()?.to_lowercase();
    let is_accessory = ACCESSORIES.iter().any(|start| base_name.starts_with(start))
        || base_name.contains("mmproj");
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
    let names = files.iter().filter_map(|file| model_name(file));
    let mut tags: Vec<&str> = names.map(|name| title_and_tag(name).1).collect();
    tags.sort_unstable();
    tags.dedup();
    tags
}

/// Returns the tag that picks the model which `file` begins among `files`: its quantization if that
/// is enough, and otherwise its whole name.
pub(crate) fn tag_of<'a>(file: &'a str, files: &[String]) -> Option<&'a str> {
    let name = model_name(file)?;
    let (_, tag) = title_and_tag(name);
    let is_enough = choose(files, tag).is_some_and(|parts| parts[0] == file);
    Some(if is_enough { tag } else { name })
}

/// What all quantizations of one model have in their names.
fn title(first_part: &str) -> Option<&str> {
    Some(title_and_tag(model_name(first_part)?).0)
}

fn title_and_tag(name: &str) -> (&str, &str) {
    let base_name = name.rsplit('/').next().unwrap_or(name);
    match base_name.rfind("-UD-").or(base_name.rfind(['-', '.'])) {
        Some(separator) => (&base_name[..separator], &base_name[separator + 1..]),
        None => ("", base_name),
    }
}

/// Returns the first part of the newest copy that was downloaded in full.
pub(crate) fn cached(cache: &Cache, tag: &str) -> Option<PathBuf> {
    fs::read_dir(cache.snapshots())
        .ok()?
        .flatten()
        .filter_map(|entry| whole_copy(cache, entry.file_name().to_str()?, tag))
        .max_by_key(|path| {
            path.symlink_metadata()
                .and_then(|link| link.modified())
                .ok()
        })
}

fn whole_copy(cache: &Cache, commit: &str, tag: &str) -> Option<PathBuf> {
    let snapshot = cache.snapshot(commit);
    let files = listing::load(cache, commit).unwrap_or_else(|| files_under(&snapshot));
    let parts = choose(&files, tag)?;
    let is_whole = parts.iter().all(|part| snapshot.join(part).exists());
    is_whole.then(|| snapshot.join(&parts[0]))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_tag_finds_the_plainest_model_that_ends_in_it() {
        let files = [
            "README.md",
            "mmproj-F16.gguf",
            "M.mmproj-Q8_0.gguf",
            "MTP/mtp-M-Q4_0.gguf",
            "eagle3-M-Q8_0.gguf",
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
        for tag in ["F16", "Q6_K", "Q8_0", "Q4_0"] {
            assert!(choose(tag).is_empty(), "{tag}");
        }
        assert_eq!(
            super::tags(&files),
            ["BF16", "Q4_K_M", "UD-Q4_K_M", "UD-Q6_K_XL"]
        );
    }

    #[test]
    fn only_the_same_model_is_offered_in_place_of_a_file() {
        let files = [
            "Large-Q8_0.gguf",
            "Large-UD-IQ2_S.gguf",
            "Q4_0/Large-Q4_0-00001-of-00002.gguf",
            "Small-Q2_K.gguf",
        ];
        let choice = super::Choice::new(&files.map(str::to_owned), "Q8_0").unwrap();
        let tags: Vec<&str> = choice.others.iter().map(|other| &*other.tag).collect();
        assert_eq!(tags, ["Q4_0", "UD-IQ2_S"]);
    }
}
