//! The text of source lines.

use std::{
    collections::HashMap,
    io::Read,
    path::{Path, PathBuf},
};

use crate::{files::Root, model::lines::Report, model::text::printable};

const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_LINE_CHARACTERS: usize = 120;

/// Adds each line's text, where its file is found: under one of `folders`, by as much of the end of
/// its path as matches, or else at the path that the compiler saw.
pub fn add_source_text(report: &mut Report, folders: &[PathBuf]) {
    let mut files = HashMap::new();
    for line in &mut report.lines {
        let (Some(file), Some(number)) = (&line.file, line.line) else { continue };
        let text = files.entry(file.clone()).or_insert_with(|| read(Path::new(file), folders));
        let found = text.as_ref().and_then(|text| text.split(|&byte| byte == b'\n').nth(number as usize - 1));
        line.source = found.map(|found| {
            let spaced = String::from_utf8_lossy(found.trim_ascii_end()).replace('\t', "    ");
            printable(spaced.as_bytes()).chars().take(MAX_LINE_CHARACTERS).collect()
        });
    }
}

fn read(path: &Path, folders: &[PathBuf]) -> Option<Vec<u8>> {
    let parts: Vec<_> = path.iter().filter(|part| *part != "/").collect();
    let endings = (0..parts.len()).map(|skipped| parts[skipped..].iter().collect::<PathBuf>());
    let in_folders = endings.flat_map(|ending| folders.iter().map(move |folder| folder.join(&ending)));
    let mut candidates = in_folders.chain([path.to_owned()]).flat_map(std::path::absolute);
    let (file, mut text) = (candidates.find_map(|path| Root::own().open(&path).ok())?, Vec::new());
    file.take(MAX_FILE_BYTES).read_to_end(&mut text).ok().map(|_| text)
}
