//! Finds a kernel function, and the ways to attach to it, best first.

use std::{cell::OnceCell, fs, os::unix::fs::MetadataExt};

use pilotlight_bpf::probe::{
    Attachment,
    attach::{KernelSite, has_kprobes},
};

use super::{Down, variant};
use crate::{
    config::probes::{Mechanism, Probe},
    model::text::did_you_mean,
    symbols::kernel::each_symbol,
};

/// What a return address is replaced by while a kretprobe tracks the call, in any kernel version.
const RETURN_TRAMPOLINES: [&str; 3] =
    ["arch_rethook_trampoline", "__kretprobe_trampoline", "kretprobe_trampoline"];

/// One function symbol of the running kernel.
#[derive(Clone, Debug)]
pub struct Symbol {
    pub name: String,
    pub module: Option<String>,
    address: u64,
    /// Whether its name is enough to tell it from all others.
    unique: bool,
}

impl Symbol {
    /// As the kernel takes it, and as `/status` shows it.
    pub fn qualified(&self) -> String {
        self.module.as_ref().map_or_else(|| self.name.clone(), |module| format!("{module}:{}", self.name))
    }

    fn site(&self) -> Result<KernelSite, String> {
        match self.address {
            _ if self.unique => Ok(KernelSite::Symbol { symbol: self.qualified(), offset: 0 }),
            0 => {
                Err("several functions have this name, and kernel.kptr_restrict hides their addresses".into())
            }
            address => Ok(KernelSite::Address(address)),
        }
    }
}

/// The kernel's functions, read at most once for a batch of probes and then dropped.
#[derive(Default)]
pub struct KernelFunctions(OnceCell<String>);

impl KernelFunctions {
    /// The name, module and address of each.
    fn all(&self) -> impl Iterator<Item = (&str, &str)> {
        let text = self.0.get_or_init(|| {
            let mut text = String::new();
            let read = each_symbol(&crate::host::Host::own(), |symbol| {
                if symbol.is_function() && symbol.module != Some("bpf") {
                    let address = format!("{:x}", symbol.address);
                    text.extend([symbol.name, " ", symbol.module.unwrap_or_default(), " ", &address, "\n"]);
                }
            });
            read.inspect_err(|error| tracing::warn!("cannot read /proc/kallsyms: {error}")).ok();
            text
        });
        text.lines().filter_map(|line| line.split_once(' '))
    }

    fn named(&self, accept: impl Fn(&str) -> bool) -> Vec<Symbol> {
        let symbol = |(name, rest): (&str, &str)| {
            let (module, address) = rest.split_once(' ')?;
            let module = (!module.is_empty()).then(|| module.to_owned());
            Some(Symbol {
                name: name.to_owned(),
                module,
                address: u64::from_str_radix(address, 16).ok()?,
                unique: true,
            })
        };
        self.all().filter(|(name, _)| accept(name)).filter_map(symbol).collect()
    }

    /// The symbols that a probe's function goes by.
    pub fn find(&self, probe: &Probe) -> Result<Vec<Symbol>, Down> {
        let function = probe.function.as_str();
        if probe.softirq().is_some() {
            return Ok(vec![Symbol { name: function.to_owned(), module: None, address: 0, unique: true }]);
        }
        let everywhere = self.named(|name| {
            name.starts_with(function) && (name == function || variant::split(name).0 == function)
        });
        let mut symbols = everywhere.clone();
        for symbol in &mut symbols {
            let rivals = everywhere.iter().filter(|other| other.name == symbol.name);
            symbol.unique =
                rivals.filter(|other| symbol.module.is_none() || other.module == symbol.module).count() == 1;
        }
        if let Some(module) = module_of(probe) {
            // What is a module on one kernel is built into another.
            let home = symbols.iter().any(|symbol| symbol.module.as_ref() == Some(&module)).then_some(module);
            symbols.retain(|symbol| symbol.module == home);
        }
        variant::keep_callable(&mut symbols, |symbol| &symbol.name);
        if symbols.is_empty() { Err(self.missing(probe, &everywhere)) } else { Ok(symbols) }
    }

    fn missing(&self, probe: &Probe, elsewhere: &[Symbol]) -> Down {
        let near = || did_you_mean(&probe.function, self.all().map(|(name, _)| variant::split(name).0));
        match (module_of(probe), elsewhere.iter().find_map(|symbol| symbol.module.as_ref())) {
            (Some(module), Some(other)) if module != *other => {
                Down::failed(format!("the function is in the module {other}, not {module}"))
            }
            (Some(module), _) if module_identity(&module).is_none() => {
                Down::waiting(format!("the module {module} is not loaded; the probe attaches when it is"))
            }
            _ => match near() {
                hint if hint.is_empty() => Down::failed(
                    "no such kernel function; it may be inlined, or in a module that is not loaded",
                ),
                hint => Down::failed(format!("no such kernel function{hint}")),
            },
        }
    }

    /// The attachment for one rung, or why there is none.
    pub fn attachment(
        &self,
        rung: Mechanism,
        probe: &Probe,
        symbols: &[Symbol],
    ) -> Result<Attachment, String> {
        match (rung, symbols) {
            (Mechanism::Fentry, [only]) if only.name.contains('.') => {
                Err(format!("the compiler renamed the function to {}", only.name))
            }
            (Mechanism::Fentry, [only]) if only.unique => Ok(Attachment::Fentry(only.qualified())),
            (Mechanism::Fentry, _) => Err("several functions have this name".into()),
            (Mechanism::Kprobe, _) if !has_kprobes() => {
                Err("this kernel has no kprobes (CONFIG_KPROBE_EVENTS)".into())
            }
            (Mechanism::Kprobe, _) => {
                // A softirq runs once on a CPU at a time, and a kretprobe tracks that many.
                let trampolines =
                    probe.softirq().is_none().then(|| self.named(|name| RETURN_TRAMPOLINES.contains(&name)));
                Ok(Attachment::Kprobe {
                    sites: symbols.iter().map(Symbol::site).collect::<Result<_, _>>()?,
                    return_trampoline: trampolines
                        .unwrap_or_default()
                        .first()
                        .map_or(0, |symbol| symbol.address),
                })
            }
            _ => Ok(Attachment::Softirq),
        }
    }
}

/// The rungs to try, in order.
pub fn rungs(probe: &Probe) -> Vec<Mechanism> {
    match (probe.mechanism, probe.softirq()) {
        (Mechanism::Auto, Some(_)) => vec![Mechanism::Fentry, Mechanism::Kprobe, Mechanism::Tracepoint],
        (Mechanism::Auto, None) => vec![Mechanism::Fentry, Mechanism::Kprobe],
        (pinned, _) => vec![pinned],
    }
}

fn module_of(probe: &Probe) -> Option<String> {
    probe.module.as_ref().map(|module| module.replace('-', "_"))
}

/// A number that changes each time a module is loaded; `None` while it is not.
pub fn module_identity(module: &str) -> Option<u64> {
    fs::metadata(format!("/sys/module/{module}")).ok().map(|directory| directory.ino())
}

/// The names of the modules that have finished loading.
pub fn live_modules() -> String {
    let list = fs::read_to_string("/proc/modules").unwrap_or_default();
    list.lines()
        .filter(|line| line.contains(" Live "))
        .filter_map(|line| line.split_inclusive(' ').next())
        .collect()
}
