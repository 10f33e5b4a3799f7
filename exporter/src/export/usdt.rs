//! The list of a file's USDT sites.

use serde_json::{Value, json};

use super::lines::aligned;

/// One place at which a USDT probe fires.
pub struct Site<'a> {
    pub provider: &'a str,
    pub name: &'a str,
    pub address: u64,
    pub has_semaphore: bool,
    pub arguments: &'a [String],
}

impl Site<'_> {
    /// The arguments' types, as a key of `by` takes them.
    fn types(&self) -> Vec<String> {
        let of = |argument: &String| match argument.split_once('@').map(|(size, _)| size.parse::<i8>()) {
            Some(Ok(size)) => {
                format!("{}{}", if size < 0 { 's' } else { 'u' }, 8 * u32::from(size.unsigned_abs()))
            }
            Some(Err(_)) => "?".into(),
            None => "u64".into(),
        };
        self.arguments.iter().map(of).collect()
    }
}

/// A line for each site, by name.
pub fn table<'a>(sites: impl Iterator<Item = Site<'a>>) -> String {
    let row = |site: Site<'_>| {
        let arguments: Vec<_> =
            site.types().iter().enumerate().map(|(index, kind)| format!("arg{index}:{kind}")).collect();
        let semaphore = if site.has_semaphore { "semaphore" } else { "" };
        vec![
            format!("{}:{}", site.provider, site.name),
            format!("{:#x}", site.address),
            semaphore.into(),
            arguments.join(" "),
        ]
    };
    let mut rows: Vec<_> = sites.map(row).collect();
    rows.sort();
    aligned(&rows, 0)
}

/// An array with an object for each site.
pub fn json<'a>(sites: impl Iterator<Item = Site<'a>>) -> Value {
    let object = |site: Site<'_>| json!({"provider": site.provider, "name": site.name, "address": site.address, "semaphore": site.has_semaphore, "arguments": site.types()});
    sites.map(object).collect()
}
