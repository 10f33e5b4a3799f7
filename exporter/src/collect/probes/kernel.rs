//! Finds a kernel function, and the methods of attaching to it.

use std::cell::OnceCell;

use pilotlight_bpf::probe::{
    Attachment,
    attach::{KernelSite, has_kprobes},
};

use super::Down;
pub use crate::symbols::Symbol;
use crate::{
    collect::hazards::require_safe_function,
    config::probes::{Mechanism, Probe},
    host::Host,
    symbols::{Kallsyms, Symbols, did_you_mean, lookup},
};

/// What a return address is replaced by while a kretprobe tracks the call, in any kernel version.
const RETURN_TRAMPOLINES: [&str; 3] =
    ["arch_rethook_trampoline", "__kretprobe_trampoline", "kretprobe_trampoline"];

/// The most functions that a glob may stand for.
const MAX_FUNCTIONS: usize = 64;

/// The kernel's functions, read at most once for a batch of probes and then dropped.
pub struct KernelFunctions {
    host: Host,
    table: OnceCell<Result<Kallsyms, String>>,
}

impl KernelFunctions {
    /// Reads nothing yet.
    pub fn new(host: &Host) -> Self {
        Self { host: host.clone(), table: OnceCell::new() }
    }

    /// The symbols that a probe's function goes by.
    pub fn find(&self, probe: &Probe) -> Result<Vec<Symbol>, Down> {
        // The default config has such a probe, and so need not read kallsyms.
        if probe.softirq().is_some() {
            return Ok(vec![Symbol { name: probe.function.clone(), ..Symbol::default() }]);
        }
        self.find_named(&probe.function, probe.module.as_deref())
    }

    /// The symbols that a name or a glob stands for.
    pub fn find_named(&self, function: &str, module: Option<&str>) -> Result<Vec<Symbol>, Down> {
        let everywhere = self.ask(|table| lookup(table, function)).map_err(Down::failed)?;
        let mut modules = everywhere.in_full().filter_map(|symbol| symbol.module.as_deref());
        let module = module.map(|module| module.replace('-', "_"));
        let found = match module.as_deref() {
            Some(module) if modules.clone().any(|own| own == module) => {
                everywhere.in_module(Some(module)).all()
            }
            // What is a module on one kernel is built into another.
            Some(_) => everywhere.in_module(None).all(),
            None => everywhere.all(),
        };
        let found = found.map_err(|_| self.missing(function, module.as_deref(), modules.next()))?;
        if found.len() > MAX_FUNCTIONS && function.contains(['*', '?']) {
            return Err(Down::failed(format!(
                "{} functions match, and a probe takes {MAX_FUNCTIONS}",
                found.len()
            )));
        }
        let safe = found.iter().try_for_each(|symbol| require_safe_function(&symbol.name));
        safe.map(|()| found).map_err(|error| Down::failed(error.to_string()))
    }

    /// The attachment for one method, or why there is none.
    pub fn attachment(
        &self,
        method: Mechanism,
        probe: &Probe,
        symbols: &[Symbol],
    ) -> Result<Attachment, String> {
        if method == Mechanism::Kprobe && !has_kprobes() {
            return Err("this kernel has no kprobes (CONFIG_KPROBE_EVENTS)".into());
        }
        self.attachment_by(method, probe, symbols)
    }

    fn attachment_by(
        &self,
        method: Mechanism,
        probe: &Probe,
        symbols: &[Symbol],
    ) -> Result<Attachment, String> {
        // A softirq's handler has a name of its own. It runs once on a CPU at a time, and a kretprobe
        // tracks that many calls, so none needs checking against the trampoline.
        let named = |accept: &dyn Fn(&str) -> bool| match probe.softirq() {
            Some(_) => Ok(Vec::new()),
            None => self.ask(|table| table.select(|symbol| accept(symbol.name))),
        };
        let is_probed = |name: &str| symbols.iter().any(|symbol| symbol.name == name);
        match (method, symbols) {
            (Mechanism::Fentry, [only]) if only.name.contains('.') => {
                Err(format!("the compiler renamed the function to {}", only.name))
            }
            (Mechanism::Fentry, [only]) if is_unique(only, &named(&is_probed)?) => {
                Ok(Attachment::Fentry(only.qualified()))
            }
            (Mechanism::Fentry, _) => Err("several functions have this name".into()),
            (Mechanism::Kprobe, _) => {
                let known = named(&|name| is_probed(name) || RETURN_TRAMPOLINES.contains(&name))?;
                let trampoline = known.iter().find(|symbol| RETURN_TRAMPOLINES.contains(&&*symbol.name));
                Ok(Attachment::Kprobe {
                    sites: symbols.iter().map(|symbol| site(symbol, &known)).collect::<Result<_, _>>()?,
                    return_trampoline: trampoline.map_or(0, |symbol| symbol.address),
                })
            }
            _ => Ok(Attachment::Softirq),
        }
    }

    fn missing(&self, function: &str, module: Option<&str>, found_in: Option<&str>) -> Down {
        match (module, found_in) {
            (Some(module), Some(other)) if module != other => {
                Down::failed(format!("the function is in the module {other}, not {module}"))
            }
            (Some(module), _) if self.host.module_identity(module).is_none() => {
                Down::waiting(format!("the module {module} is not loaded; the probe attaches when it is"))
            }
            _ => Down::failed(match self.ask(|table| did_you_mean(table, function)) {
                Ok(hint) if hint.is_empty() => {
                    "no such kernel function; it may be inlined, or in a module that is not loaded".into()
                }
                Ok(hint) if hint.contains(&format!("__traceiter_{function}")) => {
                    format!(
                        "no such kernel function; it is a tracepoint, which a span names as CATEGORY:{function}"
                    )
                }
                Ok(hint) => format!("no such kernel function{hint}"),
                Err(cause) => cause,
            }),
        }
    }

    fn ask<T>(&self, question: impl FnOnce(&Kallsyms) -> anyhow::Result<T>) -> Result<T, String> {
        let describe = |error| format!("{error:#}");
        let read = || Kallsyms::read(&self.host, |line| line.is_function && line.module != Some("bpf"));
        question(self.table.get_or_init(|| read().map_err(describe)).as_ref()?).map_err(describe)
    }
}

/// Whether the kernel can tell a symbol from all `known` ones by its qualified name.
fn is_unique(symbol: &Symbol, known: &[Symbol]) -> bool {
    let namesakes = known.iter().filter(|other| other.name == symbol.name);
    namesakes.filter(|other| symbol.module.is_none() || other.module == symbol.module).count() <= 1
}

fn site(symbol: &Symbol, known: &[Symbol]) -> Result<KernelSite, String> {
    match symbol.address {
        _ if is_unique(symbol, known) => Ok(KernelSite::Symbol { symbol: symbol.qualified(), offset: 0 }),
        0 => Err("several functions have this name, and kernel.kptr_restrict hides their addresses".into()),
        address => Ok(KernelSite::Address(address)),
    }
}

/// The attach methods to try, the best first.
pub fn attach_methods(probe: &Probe) -> Vec<Mechanism> {
    match (probe.mechanism, probe.softirq()) {
        (Mechanism::Auto, Some(_)) => vec![Mechanism::Fentry, Mechanism::Kprobe, Mechanism::Tracepoint],
        (Mechanism::Auto, None) if probe.kernel_functions().next().is_none() => vec![Mechanism::Tracepoint],
        (Mechanism::Auto, None) => vec![Mechanism::Fentry, Mechanism::Kprobe],
        (pinned, _) => vec![pinned],
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use tempfile::TempDir;

    use super::*;

    const KALLSYMS: &str = "ffffffff81000000 T vfs_read\nffffffff81000100 t show\n\
        ffffffff81000200 t tcp_rearm.isra.0\nffffffff81000300 t tcp_rearm.isra.0.cold\n\
        ffffffff81000400 T arch_rethook_trampoline\nffffffffc0000000 t show\t[nfsd]\n\
        ffffffffc0000100 t nfsd4_open\t[nfsd]\nffffffffc0100000 t vfs_read\t[bpf]\n";

    fn kernel() -> (TempDir, KernelFunctions) {
        let root = tempfile::tempdir().unwrap();
        let host = Host::at(root.path());
        fs::create_dir(host.proc("")).unwrap();
        fs::write(host.proc("kallsyms"), KALLSYMS).unwrap();
        (root, KernelFunctions::new(&host))
    }

    fn probe(function: &str, module: Option<&str>) -> Probe {
        Probe { module: module.map(str::to_owned), ..Probe::of(function) }
    }

    fn found(function: &str, module: Option<&str>) -> Result<Vec<String>, Down> {
        Ok(kernel().1.find(&probe(function, module))?.iter().map(Symbol::qualified).collect())
    }

    #[test]
    fn a_module_narrows_a_name_and_may_be_built_in() {
        assert_eq!(found("show", None).unwrap(), ["show", "nfsd:show"]);
        assert_eq!(found("show", Some("nfsd")).unwrap(), ["nfsd:show"]);
        assert_eq!(found("tcp_rearm", Some("ipv4")).unwrap(), ["tcp_rearm.isra.0"]);
        assert_eq!(found("vfs_read", None).unwrap(), ["vfs_read"]);
    }

    #[test]
    fn a_function_that_is_not_found_says_why() {
        let waiting = Down::waiting("the module xfs is not loaded; the probe attaches when it is".to_owned());
        assert_eq!(found("xfs_log", Some("xfs")), Err(waiting));
        let elsewhere = Down::failed("the function is in the module nfsd, not nfs");
        assert_eq!(found("nfsd4_open", Some("nfs")), Err(elsewhere));
        assert_eq!(
            found("vfs_raed", None),
            Err(Down::failed("no such kernel function; did you mean vfs_read?"))
        );
    }

    #[test]
    fn a_name_that_is_not_unique_is_probed_by_address() {
        let ((_root, kernel), probe) = (kernel(), probe("show", None));
        let symbols = kernel.find(&probe).unwrap();
        assert!(kernel.attachment_by(Mechanism::Fentry, &probe, &symbols[..1]).is_err());
        let Ok(Attachment::Kprobe { sites, return_trampoline }) =
            kernel.attachment_by(Mechanism::Kprobe, &probe, &symbols)
        else {
            panic!("no kprobe");
        };
        assert!(matches!(
            &sites[..],
            [KernelSite::Address(0xffff_ffff_8100_0100), KernelSite::Symbol { symbol, .. }] if symbol == "nfsd:show"
        ));
        assert_eq!(return_trampoline, 0xffff_ffff_8100_0400);
    }

    #[test]
    fn a_softirq_is_probed_without_reading_kallsyms() {
        let ((_root, kernel), probe) = (kernel(), probe("net_rx_action", None));
        let symbols = kernel.find(&probe).unwrap();
        for method in attach_methods(&probe) {
            assert!(kernel.attachment_by(method, &probe, &symbols).is_ok());
        }
        assert!(kernel.table.get().is_none());
    }
}
