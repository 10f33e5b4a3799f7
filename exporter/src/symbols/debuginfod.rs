//! Downloads debug files by build ID, and keeps them in a folder of bounded size.

use std::{
    env, fs,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};

use crate::binary::Elf;

const MAX_DOWNLOAD_BYTES: u64 = 1 << 30;
/// Past this, the oldest downloads are deleted before the next one.
const MAX_CACHE_BYTES: u64 = 2 << 30;
const DOWNLOAD_DEADLINE: Duration = Duration::from_secs(300);

/// systemd's `CacheDirectory`, or else the user's cache.
fn download_dir() -> Option<PathBuf> {
    let from = |name, below| env::var_os(name).map(|dir| Path::new(&dir).join(below));
    from("CACHE_DIRECTORY", "debuginfod")
        .or(from("XDG_CACHE_HOME", "pilotlight/debuginfod"))
        .or(from("HOME", ".cache/pilotlight/debuginfod"))
}

/// Where an earlier download would lie.
pub(super) fn download_path(build_id: &str) -> Option<PathBuf> {
    download_dir().filter(|_| !build_id.is_empty()).map(|dir| dir.join(build_id))
}

/// Asks debuginfod `servers` for a debug file, with `fetch` (as `net::download`), and keeps it where
/// [`super::debug_file::find`] looks. It blocks. `None` if no server has the file.
pub fn download(
    build_id: &str,
    servers: &[String],
    fetch: impl Fn(&str, &mut fs::File, u64, Duration) -> Result<bool>,
) -> Result<Option<Elf>> {
    if servers.is_empty() {
        return Ok(None);
    }
    ensure!(!build_id.is_empty(), "the file has no build ID");
    let dir = download_dir().context("no folder for downloads; set XDG_CACHE_HOME")?;
    fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&dir)
        .with_context(|| format!("cannot create {}", dir.display()))?;
    prune(&dir)?;
    let (path, partial) = (dir.join(build_id), dir.join(format!("{build_id}.{}", std::process::id())));
    let mut outcome = Ok(None);
    for server in servers {
        let url = format!("{}/buildid/{build_id}/debuginfo", server.trim_end_matches('/'));
        let attempt = || {
            if !fetch(&url, &mut fs::File::create(&partial)?, MAX_DOWNLOAD_BYTES, DOWNLOAD_DEADLINE)? {
                return Ok(None);
            }
            let elf = Elf::open(&partial)?;
            ensure!(elf.build_id == build_id, "debuginfod answered with a file of another build");
            fs::rename(&partial, &path)?;
            Ok(Some(elf))
        };
        let result = attempt();
        let _ = fs::remove_file(&partial);
        match result {
            Ok(None) => {}
            Ok(found) => return Ok(found),
            Err(error) => outcome = Err(error),
        }
    }
    outcome
}

fn prune(dir: &Path) -> Result<()> {
    let describe = |entry: fs::DirEntry| {
        let file = entry.metadata().ok()?;
        Some((file.modified().ok()?, file.len(), entry.path()))
    };
    let mut files: Vec<_> = fs::read_dir(dir)?.filter_map(|entry| describe(entry.ok()?)).collect();
    files.sort();
    let mut kept = 0;
    for (_, size, path) in files.iter().rev() {
        kept += size;
        if kept > MAX_CACHE_BYTES {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}
