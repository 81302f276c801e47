//! Chooses a GGUF file among those of a repository, or of its copies in the cache.

use std::fs;
use std::path::{Component, Path, PathBuf};

use reflexd_checkpoint::gguf::parts;

/// Repositories keep these beside their models.
const ACCESSORIES: [&str; 3] = ["mmproj", "imatrix", "mtp-"];

/// The names of models, without `.gguf` and the numbers of parts, each with its first file.
fn models(files: &[String]) -> impl Iterator<Item = (&str, &String)> {
    files.iter().filter_map(|file| {
        let (all, stem) = (parts(file), file.strip_suffix(".gguf")?);
        let name = file.rsplit('/').next()?.to_lowercase();
        let is_inside = Path::new(file)
            .components()
            .all(|part| matches!(part, Component::Normal(_)));
        let is_model = is_inside
            && all[0] == *file
            && !ACCESSORIES.iter().any(|start| name.starts_with(start));
        is_model.then(|| {
            (
                if all.len() > 1 {
                    &stem[..stem.len() - "-00001-of-00002".len()]
                } else {
                    stem
                },
                file,
            )
        })
    })
}

/// `tag` is a file's name, or how that ends. Of several, the plainest is taken. Returns all its parts.
pub(super) fn choose(files: &[String], tag: &str) -> Option<Vec<String>> {
    let tag = tag.to_lowercase();
    let ends_so = |name: &str| {
        name.to_lowercase()
            .strip_suffix(&tag)
            .is_some_and(|start| start.is_empty() || start.ends_with(['-', '.', '_', '/']))
    };
    let matching = models(files).filter(|(stem, file)| ends_so(stem) || ends_so(file));
    matching
        .min_by_key(|&(stem, _)| (stem.len(), stem))
        .map(|(_, file)| parts(file))
}

/// For a message.
pub(super) fn tags(files: &[String]) -> Vec<&str> {
    let start = |stem: &str| {
        stem.rfind("-UD-")
            .or(stem.rfind(['-', '.', '/']))
            .map_or(0, |before| before + 1)
    };
    let mut tags: Vec<&str> = models(files)
        .map(|(stem, _)| &stem[start(stem)..])
        .collect();
    tags.sort_unstable();
    tags.dedup();
    tags
}

/// The first part of the newest whole copy.
pub(super) fn cached(snapshots: &Path, tag: &str) -> Option<PathBuf> {
    let whole_copy = |snapshot: PathBuf| {
        let paths: Vec<PathBuf> = choose(&files_under(&snapshot), tag)?
            .iter()
            .map(|part| snapshot.join(part))
            .collect();
        paths
            .iter()
            .all(|path| path.exists())
            .then(|| paths[0].clone())
    };
    let copies = fs::read_dir(snapshots)
        .ok()?
        .flatten()
        .filter_map(|entry| whole_copy(entry.path()));
    copies.max_by_key(|path| {
        path.symlink_metadata()
            .and_then(|link| link.modified())
            .ok()
    })
}

fn files_under(folder: &Path) -> Vec<String> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        match entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            true => files.extend(
                files_under(&entry.path())
                    .into_iter()
                    .map(|file| format!("{name}/{file}")),
            ),
            false => files.push(name),
        }
    }
    files
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_tag_finds_the_plainest_model_that_ends_in_it() {
        let files = "README.md mmproj-F16.gguf M-UD-Q4_K_M.gguf M-Q4_K_M.gguf M-UD-Q6_K_XL.gguf ../M-Q8_0.gguf \
                     BF16/M-BF16-00002-of-00002.gguf BF16/M-BF16-00001-of-00002.gguf";
        let files: Vec<String> = files.split(' ').map(str::to_owned).collect();
        let choose = |tag| super::choose(&files, tag).unwrap_or_default();
        assert_eq!(choose("q4_k_m"), ["M-Q4_K_M.gguf"]);
        assert_eq!(
            [choose("UD-Q4_K_M"), choose("M-UD-Q4_K_M.gguf")],
            [["M-UD-Q4_K_M.gguf"]; 2]
        );
        assert_eq!(
            choose("BF16"),
            [
                "BF16/M-BF16-00001-of-00002.gguf",
                "BF16/M-BF16-00002-of-00002.gguf"
            ]
        );
        assert!(
            ["F16", "Q6_K", "Q8_0"]
                .iter()
                .all(|tag| choose(tag).is_empty())
        );
        assert_eq!(
            super::tags(&files),
            ["BF16", "Q4_K_M", "UD-Q4_K_M", "UD-Q6_K_XL"]
        );
    }
}
