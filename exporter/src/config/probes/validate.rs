//! What a probe's types cannot say.

use std::time::Duration;

use pilotlight_bpf::probe::MAX_ARGUMENTS;

use super::{Key, Mechanism, Point, Probe, SOFTIRQ_HANDLERS};
use crate::{
    config::{
        Invalid,
        value::{Span, within},
    },
    model::text::did_you_mean,
};

const MAX_PROBES: usize = 1000;
const MAX_NAME_BYTES: usize = 1024;

impl Probe {
    /// Checks what the types cannot. An error's key is relative to the probe.
    pub fn validate(&self) -> Result<(), Invalid> {
        self.validate_subject()?;
        self.name.iter().try_for_each(|name| check_name("name", name))?;
        if let Some(slow) = self.slow {
            within("slow", slow, Span(Duration::from_micros(1))..=Span::seconds(3600))?;
        }
        self.validate_keys()?;
        if self.binary.is_some() {
            self.validate_binary()?;
        }
        if self.is_in_kernel() { self.validate_kernel() } else { Ok(()) }
    }

    fn validate_subject(&self) -> Result<(), Invalid> {
        let (has_span, has_usdt) = (self.from.is_some() || self.to.is_some(), self.usdt.is_some());
        let names_usdt = has_usdt || self.points().any(|(_, point)| matches!(point, Point::Usdt(_)));
        let (key, problem) = match () {
            () if usize::from(has_span) + usize::from(has_usdt) + usize::from(!self.function.is_empty())
                > 1 =>
            {
                (
                    if has_usdt { "usdt" } else { "function" },
                    "a probe has a function, a USDT site, or `from` and `to`; keep one of the three",
                )
            }
            () if has_span && self.span().is_none() => {
                (if self.to.is_some() { "to" } else { "from" }, "a span needs both `from` and `to`")
            }
            () if names_usdt && self.binary.is_none() => {
                ("binary", "a USDT site lies in a program or library; name that as the `binary`")
            }
            () if !self.key.is_empty() && !has_span && !has_usdt => {
                ("key", "only a span has a key; write `from` and `to`, or split with `by`")
            }
            () if self.key.len() > MAX_ARGUMENTS => ("key", "a key has at most 3 values"),
            () if has_span && self.from == self.to && self.key.iter().any(|join| join.from != join.to) => {
                ("key", "the span begins and ends at one point, which has one name for each value")
            }
            () if has_span
                && self.binary.is_some()
                && self.points().all(|(_, point)| !self.is_user_point(point)) =>
            {
                ("binary", "neither point lies in it; remove it")
            }
            () if has_span || has_usdt => return Ok(()),
            () => return check_name("function", &self.function),
        };
        Err(Invalid::at(key, problem))
    }

    fn validate_keys(&self) -> Result<(), Invalid> {
        let mut values = 0;
        for (index, key) in self.by.iter().enumerate() {
            let fail = |problem: String| Err(Invalid::at(format!("by[{index}]"), problem));
            if self.by[..index].iter().any(|earlier| earlier.label() == key.label()) {
                return fail(format!("the label {} is already in the list; remove one", key.label()));
            }
            let Key::Value(operand) = key else { continue };
            values += 1;
            let hint = did_you_mean(&operand.path[0], ["cpu", "comm", "pod", "retval", "arg0"]);
            if !self.is_in_kernel() && !operand.is_word() {
                return fail(format!(
                    "a function of a binary is split only by cpu, comm, pod, retval, or arg0, arg1 and so on{hint}"
                ));
            } else if !self.is_in_kernel() && operand.is_result() && self.function.is_empty() {
                return fail("only a function has a result; a USDT site has arg0, arg1 and so on".into());
            } else if self.softirq().is_some() {
                return fail(format!("a softirq's handler has no argument to split by{hint}"));
            } else if values > MAX_ARGUMENTS {
                return fail(format!("too many arguments; keep at most {MAX_ARGUMENTS}"));
            }
        }
        Ok(())
    }

    fn validate_binary(&self) -> Result<(), Invalid> {
        let binary = self.binary.clone().unwrap_or_default();
        if self.module.is_some() && !self.is_in_kernel() {
            Err(Invalid::at(
                "module",
                "a function is in a kernel module or in a binary; remove one of the two",
            ))
        } else if self.mechanism != Mechanism::Auto && !self.is_in_kernel() {
            Err(Invalid::at("mechanism", "a function of a binary always takes uprobes; remove the mechanism"))
        } else if !binary.is_absolute() && binary.components().count() != 1 {
            Err(Invalid::at("binary", "write a path that starts with /, or a file's name alone"))
        } else {
            Ok(())
        }
    }

    fn validate_kernel(&self) -> Result<(), Invalid> {
        let is_symbol = |name: &str, others: &str| {
            !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c))
        };
        if let Some((key, function)) =
            self.kernel_functions().find(|(_, function)| !is_symbol(function, "_.*?"))
        {
            let fix = "write its exact name or a glob, or set `binary` for a function of a program";
            return Err(Invalid::at(key, format!("{function:?} is no kernel function; {fix}")));
        }
        if self.module.as_ref().is_some_and(|module| !is_symbol(module, "_.-")) {
            return Err(Invalid::at("module", "write the module's name as lsmod prints it"));
        }
        match (self.mechanism, self.kernel_functions().next()) {
            (Mechanism::Tracepoint, Some(_)) if self.softirq().is_none() => {
                let handlers = SOFTIRQ_HANDLERS.map(|(function, _)| function).join(", ");
                Err(Invalid::at("mechanism", format!("tracepoints bracket only {handlers}; write auto")))
            }
            (Mechanism::Fentry | Mechanism::Kprobe, None) => {
                Err(Invalid::at("mechanism", "neither point is a kernel function; remove it"))
            }
            _ => Ok(()),
        }
    }
}

fn check_name(key: &str, name: &str) -> Result<(), Invalid> {
    if name.trim().is_empty() {
        Err(Invalid::at(key, format!("the {key} is missing; write it as in `{key}: net_rx_action`")))
    } else if name.len() > MAX_NAME_BYTES || name.contains(char::is_control) {
        Err(Invalid::at(key, format!("write one line of at most {MAX_NAME_BYTES} bytes")))
    } else {
        Ok(())
    }
}

/// Checks the `probes` section.
pub fn validate(probes: &[Probe]) -> Result<(), Invalid> {
    if probes.len() > MAX_PROBES {
        return Err(Invalid::at("probes", format!("too many probes; keep at most {MAX_PROBES}")));
    }
    let names: Vec<_> = probes.iter().map(Probe::name).collect();
    for (index, (probe, name)) in probes.iter().zip(&names).enumerate() {
        probe
            .validate()
            .map_err(|invalid| Invalid::at(format!("probes[{index}].{}", invalid.key), invalid.problem))?;
        if let Some(first) = names[..index].iter().position(|earlier| earlier == name) {
            let problem = format!(
                "duplicate probe name {name:?}, which probes[{first}] has; remove one, or give it another `name`"
            );
            return Err(Invalid::at(format!("probes[{index}]"), problem));
        }
    }
    Ok(())
}
