//! The kernel's modules, and what tells one build or one loading of them from another.

use std::{fs, os::unix::fs::MetadataExt};

use super::Host;
use crate::binary::build_id_in;

/// A module that is in the kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LoadedModule {
    pub name: String,
    /// 0 if `kernel.kptr_restrict` hides it.
    pub address: u64,
    /// False while it is being loaded or unloaded.
    pub is_live: bool,
}

impl Host {
    /// The modules; none on a kernel that was built without support for them, which has no such list.
    pub fn modules(&self) -> Vec<LoadedModule> {
        let module = |line: &str| {
            let fields: Vec<_> = line.split(' ').collect();
            let [name, _size, _uses, _users, state, address, ..] = fields[..] else { return None };
            let address = u64::from_str_radix(address.trim_start_matches("0x"), 16).unwrap_or(0);
            Some(LoadedModule { name: name.to_owned(), address, is_live: state == "Live" })
        };
        fs::read_to_string(self.proc("modules")).unwrap_or_default().lines().filter_map(module).collect()
    }

    /// The names of the modules that have finished loading.
    pub fn live_modules(&self) -> Vec<String> {
        self.modules().into_iter().filter(|module| module.is_live).map(|module| module.name).collect()
    }

    /// A number that changes each time a module is loaded; `None` while it is not.
    pub fn module_identity(&self, module: &str) -> Option<u64> {
        fs::metadata(self.sys(format_args!("module/{module}"))).ok().map(|directory| directory.ino())
    }

    /// The build ID of a loaded module, or for `None` of the kernel itself, if it has one.
    pub fn kernel_build_id(&self, module: Option<&str>) -> Option<String> {
        let notes = match module {
            Some(module) => self.sys(format_args!("module/{module}/notes/.note.gnu.build-id")),
            None => self.sys("kernel/notes"),
        };
        build_id_in(&fs::read(notes).ok()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_module_that_is_still_loading_is_not_live() {
        let root = tempfile::tempdir().unwrap();
        let host = Host::at(root.path());
        assert_eq!(host.modules(), []);
        fs::create_dir(host.proc("")).unwrap();
        let list = "nfsd 716800 1 - Loading 0xffffffffc0a00000 (E+)\n\
                    sunrpc 692224 2 nfsd,lockd, Live 0xffffffffc0600000\n";
        fs::write(host.proc("modules"), list).unwrap();
        assert_eq!(host.live_modules(), ["sunrpc"]);
        assert_eq!(host.modules()[0].address, 0xffff_ffff_c0a0_0000);
    }
}
