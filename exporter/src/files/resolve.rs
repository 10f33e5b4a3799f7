//! Resolves a path within a root, one name at a time.
//!
//! `openat2` could do it in one call. But systemd's `RestrictSUIDSGID`, which `DynamicUser` implies, forbids
//! that, and it would not tell which name a look-up is stuck on.

use std::{
    ffi::{OsStr, OsString},
    io,
    os::{fd::OwnedFd, unix::ffi::OsStringExt},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{FileType, Mode, OFlags, openat, readlinkat},
    io::Errno,
};

use super::{
    session::Session,
    stalls::{Group, Place},
    wire::About,
};

/// The most names in a path and the links on its way.
const MAX_STEPS: usize = 256;

enum Step {
    Entry(OwnedFd, About),
    Link(PathBuf),
}

/// An `O_PATH` descriptor. Neither `..` nor a link leads out of `root`: a link in `/proc` is read as text too.
pub(super) fn in_root(session: &Session, root: OwnedFd, path: &Path) -> io::Result<OwnedFd> {
    let names = |path: &Path| path.iter().rev().map(OsStr::to_owned).collect::<Vec<_>>();
    let (mut pending, mut above, mut here) = (names(path), Vec::new(), (About::cached(&root)?, root));
    for _ in 0..MAX_STEPS {
        let Some(name) = pending.pop() else { return Ok(here.1) };
        match name.as_encoded_bytes() {
            b"/" => here = above.drain(..).next().unwrap_or(here),
            b".." => here = above.pop().unwrap_or(here),
            b"." => {}
            _ => {
                let place = Place::new(Some(Group::Names(here.0.device)), (here.0.inode, &name));
                match session.attend(place, || step(&here.1, &name, pending.is_empty()))? {
                    Step::Entry(entry, about) => above.push(std::mem::replace(&mut here, (about, entry))),
                    Step::Link(target) => pending.extend(names(&target)),
                }
            }
        }
    }
    Err(Errno::LOOP.into())
}

fn step(directory: &OwnedFd, name: &OsStr, is_last: bool) -> io::Result<Step> {
    let open = |more| {
        openat(directory, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC | more, Mode::empty())
    };
    // Only asking for a directory sets off an automount.
    let entry = match open(if is_last { OFlags::empty() } else { OFlags::DIRECTORY }) {
        Err(Errno::NOTDIR) => open(OFlags::empty()),
        entry => entry,
    }?;
    let about = About::cached(&entry)?;
    if about.kind() != FileType::Symlink {
        return Ok(Step::Entry(entry, about));
    }
    Ok(Step::Link(OsString::from_vec(readlinkat(&entry, "", Vec::new())?.into_bytes()).into()))
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use crate::files::Root;

    #[test]
    fn no_path_or_link_leads_out_of_the_root() {
        let outer = tempfile::tempdir().unwrap();
        let inner = outer.path().join("root");
        fs::create_dir_all(inner.join("usr/lib")).unwrap();
        fs::write(outer.path().join("file"), "outside").unwrap();
        fs::write(inner.join("file"), "inside").unwrap();
        for (link, target) in
            [("lib", "usr/lib"), ("usr/lib/up", "../../../file"), ("usr/top", "/"), ("loop", "loop")]
        {
            symlink(target, inner.join(link)).unwrap();
        }
        symlink(outer.path().join("file"), inner.join("absolute")).unwrap();
        let read = |path: &str| Root::at(&inner).open(path.as_ref()).and_then(std::io::read_to_string);
        for path in ["/file", "../file", "/lib/up", "/lib/../../file", "/usr/top/./usr/top/../file"] {
            assert_eq!(read(path).unwrap(), "inside", "{path}");
        }
        let errors = ["/absolute", "/loop", "/file/x"].map(|path| read(path).unwrap_err().raw_os_error());
        assert_eq!(errors, [libc::ENOENT, libc::ELOOP, libc::ENOTDIR].map(Some));
    }
}
