//! Which sites are of the namespace that has an inode now. A site has its namespace's cookie, which a reading lacks.

/// What the sites have shown of a namespace's cookie.
#[derive(Clone, Copy, Default)]
pub enum Cookie {
    #[default]
    Unknown,
    /// That was of the namespace that had the inode before.
    Not(u32),
    /// It may be of that one, whose last drops are seen after its end.
    Perhaps(u32),
    Is(u32),
}

impl Cookie {
    /// `seen` is the cookie of the inode's newest site, if that has dropped packets since the last reading.
    pub fn after(self, seen: Option<u32>) -> Self {
        match (self, seen) {
            (_, None) => self,
            (Self::Not(former), Some(seen)) if former == seen => Self::Perhaps(seen),
            (_, Some(seen)) => Self::Is(seen),
        }
    }

    /// The same for the namespace that has taken over the inode since then.
    pub fn of_successor(self, seen: Option<u32>) -> Self {
        match (self, seen) {
            (Self::Is(own) | Self::Perhaps(own), _) if seen.is_none_or(|seen| seen == own) => Self::Not(own),
            _ => seen.map_or(Self::Unknown, Self::Perhaps),
        }
    }

    /// Whether `seen` proves that another namespace has.
    pub fn is_replaced_by(self, seen: Option<u32>) -> bool {
        matches!((self, seen), (Self::Is(own), Some(seen)) if own != seen)
    }

    /// Whether a site with this cookie may be of the namespace.
    pub fn admits(self, cookie: u32) -> bool {
        match self {
            Self::Unknown => true,
            Self::Not(former) => cookie != former,
            Self::Perhaps(own) | Self::Is(own) => cookie == own,
        }
    }
}
