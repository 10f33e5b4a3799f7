//! What the value of a field stands for, and how people write it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use nix::sys::signal::Signal;

use crate::model::text::{error_name, printable};

/// How to read a value.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Meaning {
    #[default]
    Plain,
    Enum(Vec<(i64, String)>),
    /// The name of 0, if it has one, is among those of the bits.
    Flags(Vec<(i64, String)>),
    /// An address in the kernel's code.
    Code,
    /// An IPv4 or IPv6 address, in network order.
    Address,
    /// A `struct sockaddr`.
    SocketAddress,
    /// The kernel's own `dev_t`.
    Device,
    Signal,
    /// Negative for an error.
    Result,
}

const DEVICE_MINOR_BITS: u32 = 20;
/// Where a `struct sockaddr` has its port, and for each family its address.
pub const PORT_OFFSET: u16 = 2;
pub const SOCKET_FAMILIES: [(u16, u16); 2] = [(libc::AF_INET as u16, 4), (libc::AF_INET6 as u16, 8)];

impl Meaning {
    /// The name of a value, given as a number and as its bytes; `None` if it has none. Code is named elsewhere.
    pub fn name(&self, number: i64, bytes: &[u8]) -> Option<String> {
        match self {
            Self::Plain | Self::Code => None,
            Self::Enum(names) => {
                names.iter().find(|(value, _)| *value == number).map(|(_, name)| name.clone())
            }
            Self::Flags(names) => flags(names, number),
            Self::Address => address(bytes).map(|address| address.to_canonical().to_string()),
            Self::SocketAddress => socket_address(bytes),
            Self::Device => {
                Some(format!("{}:{}", number >> DEVICE_MINOR_BITS, number & ((1 << DEVICE_MINOR_BITS) - 1)))
            }
            Self::Signal => {
                Signal::try_from(i32::try_from(number).ok()?).ok().map(|signal| signal.to_string())
            }
            Self::Result => error_name(number).map(str::to_owned),
        }
    }

    /// Every name that stands for a number.
    pub fn names(&self) -> Vec<(i64, String)> {
        let named = |number| Some((number, self.name(number, &[])?));
        match self {
            Self::Enum(names) | Self::Flags(names) => names.clone(),
            Self::Signal => (1..32).filter_map(named).collect(),
            Self::Result => (-600..0).filter_map(named).collect(),
            _ => Vec::new(),
        }
    }

    /// The number of a device that is written `major:minor`.
    pub fn device(text: &str) -> Option<i64> {
        let (major, minor) = text.split_once([':', ','])?;
        Some(
            i64::from(major.parse::<u16>().ok()?) << DEVICE_MINOR_BITS
                | i64::from(minor.parse::<u32>().ok()?),
        )
    }
}

fn flags(names: &[(i64, String)], number: i64) -> Option<String> {
    let mut left = number;
    let mut is_set = |bits: i64| {
        let is_set = if bits == 0 { number == 0 } else { left & bits == bits };
        left &= if is_set { !bits } else { !0 };
        is_set
    };
    let mut set: Vec<_> =
        names.iter().filter(|(bits, _)| is_set(*bits)).map(|(_, name)| name.clone()).collect();
    set.extend((left != 0 && !set.is_empty()).then(|| format!("{left:#x}")));
    (!set.is_empty()).then(|| set.join("|"))
}

fn address(bytes: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(bytes).map(|bytes| Ipv4Addr::from(bytes).into());
    v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(|bytes| Ipv6Addr::from(bytes).into())).ok()
}

fn socket_address(bytes: &[u8]) -> Option<String> {
    let (family, rest) =
        bytes.split_first_chunk().map(|(family, rest)| (u16::from_ne_bytes(*family), rest))?;
    if family == libc::AF_UNIX as u16 {
        return Some(
            rest.strip_prefix(&[0]).map_or_else(|| printable(rest), |name| format!("@{}", printable(name))),
        );
    }
    let ((_, offset), length) =
        SOCKET_FAMILIES.into_iter().zip([4, 16]).find(|((own, _), _)| *own == family)?;
    let port = u16::from_be_bytes(*bytes[PORT_OFFSET.into()..].first_chunk()?);
    Some(SocketAddr::new(address(bytes.get(offset.into()..)?.get(..length)?)?, port).to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_written_as_the_usual_tools_write_them() {
        let name = |meaning: Meaning, number, bytes: &[u8]| meaning.name(number, bytes).unwrap_or_default();
        assert_eq!(name(Meaning::SocketAddress, 0, &[2, 0, 0, 53, 10, 0, 0, 1]), "10.0.0.1:53");
        let v6 = [&[10, 0, 1, 187, 0, 0, 0, 0][..], &Ipv6Addr::LOCALHOST.octets()].concat();
        assert_eq!(name(Meaning::SocketAddress, 0, &v6), "[::1]:443");
        assert_eq!(name(Meaning::SocketAddress, 0, b"\x01\0/run/x\0junk"), "/run/x");
        assert_eq!(name(Meaning::Device, 254 << 20 | 16, &[]), "254:16");
        assert_eq!(
            [-2, -512, 2].map(|number| name(Meaning::Result, number, &[])),
            ["ENOENT", "ERESTARTSYS", ""]
        );
        let states = || Meaning::Flags(vec![(0, "R".into()), (1, "S".into()), (2, "D".into())]);
        assert_eq!(
            [0, 3, 0x102, 0x100].map(|number| name(states(), number, &[])),
            ["R", "S|D", "D|0x100", ""]
        );
    }
}
