//! Carries out the requests about a folder of pilotlight's own.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, ErrorKind, Read},
    os::{
        fd::BorrowedFd,
        unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt},
    },
    path::Path,
};

use rustix::{
    fs::{FlockOperation, flock},
    io::Errno,
};

use super::{
    folder::in_memory,
    wire::{FolderRequest, Packet},
};

const MAX_FILE_BYTES: u64 = 64 << 20;
const MAX_LISTED: usize = 1 << 16;
/// What a file is called until it is whole. There is one writer, which writes one file at a time.
const UNFINISHED: &str = ".unfinished";

/// The lock that a client holds.
#[derive(Default)]
pub(super) struct FolderSession {
    lock: Option<File>,
}

impl FolderSession {
    pub fn answer(
        &mut self,
        request: &FolderRequest,
        path: &Path,
        with: Option<BorrowedFd>,
    ) -> io::Result<Packet> {
        let carrying = |bytes: &[u8]| Ok(Packet { bytes: Vec::new(), descriptor: Some(in_memory(bytes)?) });
        match request {
            FolderRequest::Claim { inner } => {
                Ok(Packet { bytes: vec![self.claim(path, inner)?.into()], descriptor: None })
            }
            FolderRequest::List => carrying(&serde_json::to_vec(&list(path)?)?),
            FolderRequest::Read => carrying(&read(path)?),
            FolderRequest::Write => {
                self.lock.as_ref().ok_or(Errno::NOLCK)?;
                write(path, &mut File::from(with.ok_or(Errno::BADF)?.try_clone_to_owned()?))?;
                Ok(Packet::default())
            }
            FolderRequest::Remove => {
                self.lock.as_ref().ok_or(Errno::NOLCK)?;
                unless_missing(fs::remove_file(path)).map(|_| Packet::default())
            }
        }
    }

    fn claim(&mut self, root: &Path, inner: &[String]) -> io::Result<bool> {
        let (path, identity) = (root.join("lock"), |file: fs::Metadata| (file.dev(), file.ino()));
        let held = self.lock.as_ref().map(File::metadata).transpose()?.map(identity);
        if held.is_some() && unless_missing(fs::metadata(&path))?.map(identity) == held {
            return Ok(false);
        }
        self.lock = None;
        for name in inner {
            DirBuilder::new().recursive(true).mode(0o700).create(root.join(name))?;
        }
        let lock = private().create(true).open(path)?;
        flock(&lock, FlockOperation::NonBlockingLockExclusive)?;
        self.lock = Some(lock);
        Ok(true)
    }
}

fn private() -> fs::OpenOptions {
    let mut options = File::options();
    options.write(true).mode(0o600).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    options
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

fn list(folder: &Path) -> io::Result<Vec<(String, u64)>> {
    let mut files = Vec::new();
    for entry in unless_missing(fs::read_dir(folder))?.into_iter().flatten().take(MAX_LISTED) {
        let entry = entry?;
        if let Some(file) = unless_missing(entry.metadata())?.filter(fs::Metadata::is_file) {
            files.push((entry.file_name().to_string_lossy().into_owned(), file.len()));
        }
    }
    Ok(files)
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let (file, mut bytes) =
        (File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?, Vec::new());
    if file.metadata()?.len() > MAX_FILE_BYTES {
        return Err(Errno::FBIG.into());
    }
    file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn write(path: &Path, content: &mut File) -> io::Result<()> {
    let (folder, unfinished) = (path.parent().ok_or(Errno::INVAL)?, path.with_file_name(UNFINISHED));
    unless_missing(fs::remove_file(&unfinished))?;
    let mut file = private().create_new(true).open(&unfinished)?;
    let written = io::copy(content, &mut file).and_then(|_| file.sync_data());
    if let Err(error) = written.and_then(|()| fs::rename(&unfinished, path)) {
        let _ = fs::remove_file(&unfinished);
        return Err(error);
    }
    File::open(folder)?.sync_all()
}
