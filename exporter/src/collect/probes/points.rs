//! The points of a span that lie in a file: entries of functions, and USDT sites.

use std::cell::OnceCell;

use anyhow::{Context, Result, bail, ensure};
use pilotlight_bpf::probe::{Argument, Departure, Reading, UserSite};

use super::{
    sites::{self, MAX_SITES, Plan},
    user_values,
};
use crate::{
    arch::Code,
    binary::{
        Elf,
        relocations::{TableSymbol, symbol_table},
        usdt::UsdtSite,
    },
    config::probes::{Operand, Point, Probe as Entry, Usdt},
    model::{glob::Glob, text::did_you_mean},
};

/// How the names of two sites end that bracket something.
const PAIRS: [(&str, &str); 7] = [
    ("start", "done"),
    ("start", "end"),
    ("start", "stop"),
    ("begin", "end"),
    ("entry", "return"),
    ("entry", "exit"),
    ("enter", "exit"),
];

/// One instruction of a point.
struct Place {
    site: UserSite,
    usdt: Option<UsdtSite>,
}

struct File<'a> {
    elf: &'a Elf,
    names: &'a Elf,
    variables: OnceCell<Vec<TableSymbol>>,
}

/// The sites that answer to a name, which may be a glob.
pub fn usdt_sites<'a>(all: &'a [UsdtSite], wanted: &Usdt) -> Vec<&'a UsdtSite> {
    let (provider, name) =
        (Glob::parse(wanted.provider.as_deref().unwrap_or("*")), Glob::parse(&wanted.name));
    all.iter().filter(|site| provider.matches(&site.provider) && name.matches(&site.name)).collect()
}

/// Plans the uprobes of a span, or of a `usdt` entry.
pub fn plan(elf: &Elf, names: &Elf, entry: &Entry) -> Result<Plan> {
    let file = File { elf, names, variables: OnceCell::new() };
    let (from, to) = match (&entry.usdt, entry.span()) {
        (Some(wanted), _) => pair(&elf.usdt_sites()?, wanted),
        (None, span) => span.map(|(from, to)| (from.clone(), Some(to.clone()))).context("it is no span")?,
    };
    let mut plan = Plan::default();
    let mut find = |point: &Point| {
        if entry.is_user_point(point) { file.find(point, &mut plan.symbols) } else { Ok(Vec::new()) }
    };
    let (starts, ends) = (find(&from)?, to.as_ref().filter(|to| **to != from).map_or(Ok(Vec::new()), find)?);

    // As in the kernel, a value is the first point's if that has it.
    let read_all = |places: &[Place], operand: &Operand| {
        places.iter().map(|place| file.read(place, operand)).collect::<Result<Vec<_>>>()
    };
    let (mut first, mut second) =
        (vec![Reading::default(); starts.len()], vec![Reading::default(); ends.len()]);
    for (index, operand) in
        entry.operands().enumerate().filter(|(_, operand)| operand.is_word() && !operand.is_result())
    {
        match read_all(&starts, operand) {
            Ok(_) if matches!(from, Point::Tracepoint(_)) => second
                .iter_mut()
                .zip(read_all(&ends, operand)?)
                .for_each(|(reading, way)| reading.at_end[index] = Some(way)),
            Ok(ways) => {
                first.iter_mut().zip(ways).for_each(|(reading, way)| reading.at_start[index] = Some(way))
            }
            Err(cause) if ends.is_empty() => return Err(cause),
            Err(_) => second
                .iter_mut()
                .zip(read_all(&ends, operand)?)
                .for_each(|(reading, way)| reading.at_end[index] = Some(way)),
        }
    }
    for (index, join) in entry.key.iter().enumerate() {
        for (readings, places, operand) in [(&mut first, &starts, &join.from), (&mut second, &ends, &join.to)]
        {
            readings
                .iter_mut()
                .zip(read_all(places, operand)?)
                .for_each(|(reading, way)| reading.join[index] = Some(way));
        }
    }

    let of_start =
        to.as_ref().map_or(Some(Departure::Instant), |to| (*to == from).then_some(Departure::Leaves));
    let starts =
        starts.into_iter().map(|place| UserSite { enters: to.is_some(), departure: of_start, ..place.site });
    let ends = ends.into_iter().map(|place| UserSite {
        enters: false,
        departure: Some(Departure::Leaves),
        ..place.site
    });
    plan.sites = (0..).zip(starts.chain(ends)).map(|(reading, site)| UserSite { reading, ..site }).collect();
    plan.readings = [first, second].concat();
    ensure!(plan.sites.len() <= MAX_SITES, "the names stand for {} places; name fewer", plan.sites.len());
    Ok(plan)
}

/// The two sites of which `wanted` is the first or the stem; or else `wanted` by itself.
fn pair(all: &[UsdtSite], wanted: &Usdt) -> (Point, Option<Point>) {
    let named =
        |name: String| Some(Usdt { name, ..wanted.clone() }).filter(|site| !usdt_sites(all, site).is_empty());
    let found = PAIRS.iter().find_map(|(first, last)| {
        let own = wanted.name.strip_suffix(first).map(str::to_owned);
        let stems = ["__", "_"]
            .map(|gap| format!("{}{gap}", wanted.name))
            .into_iter()
            .filter(|_| named(wanted.name.clone()).is_none());
        own.into_iter()
            .chain(stems)
            .find_map(|stem| named(format!("{stem}{first}")).zip(named(format!("{stem}{last}"))))
    });
    found.map_or((Point::Usdt(wanted.clone()), None), |(from, to)| (Point::Usdt(from), Some(Point::Usdt(to))))
}

impl File<'_> {
    fn find(&self, point: &Point, symbols: &mut Vec<String>) -> Result<Vec<Place>> {
        let Point::Usdt(wanted) = point else {
            let entries = sites::entries(self.elf, self.names, &point.to_string())
                .with_context(|| point.to_string())?;
            symbols.extend(entries.symbols);
            return Ok(entries.sites.into_iter().map(|site| Place { site, usdt: None }).collect());
        };
        let all = self.elf.usdt_sites()?;
        let (found, name) =
            (usdt_sites(&all, wanted), |site: &UsdtSite| format!("{}:{}", site.provider, site.name));
        if all.is_empty() {
            bail!("the file has no USDT sites");
        } else if found.is_empty() {
            let near = did_you_mean(&wanted.to_string(), all.iter().map(name));
            bail!(
                "no USDT site {wanted}{}",
                if near.is_empty() { "; `pilotlight latency --list --binary` shows them all" } else { &near }
            );
        }
        symbols.extend(found.iter().map(|site| format!("usdt:{}", name(site))));
        found
            .into_iter()
            .map(|site| self.place_of(site).with_context(|| format!("the note of {} is damaged", name(site))))
            .collect()
    }

    /// A note could name any address, so that must be a `nop` at which an instruction begins.
    fn place_of(&self, usdt: &UsdtSite) -> Option<Place> {
        let code = Code::decode(&[(
            usdt.address,
            self.elf.read_at(usdt.address, crate::arch::INSTRUCTION_ALIGNMENT.into()).ok()?,
        )])
        .ok()?;
        let offset = self.elf.offset_of_code(usdt.address).filter(|_| code.instructions()[0].is_nop)?;
        let semaphore = if usdt.semaphore == 0 { 0 } else { self.elf.offset_of(usdt.semaphore)? };
        Some(Place { site: UserSite { offset, semaphore, ..UserSite::default() }, usdt: Some(usdt.clone()) })
    }

    fn read(&self, place: &Place, operand: &Operand) -> Result<Argument> {
        ensure!(
            operand.is_word() && !operand.is_result(),
            "{operand}: a point in a binary has only arg0, arg1 and so on"
        );
        let variable = |name: &str| {
            let table = || {
                symbol_table(self.names, ".symtab")
                    .or_else(|_| symbol_table(self.elf, ".dynsym"))
                    .unwrap_or_default()
            };
            self.variables
                .get_or_init(table)
                .iter()
                .find(|symbol| symbol.name == name && symbol.section != 0)
                .map(|symbol| symbol.value)
        };
        match &place.usdt {
            Some(site) => user_values::of_usdt(operand, site, variable),
            None => user_values::of_function(operand, place.site.go),
        }
    }
}
