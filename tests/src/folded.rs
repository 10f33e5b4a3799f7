//! Folded stacks: `comm;root;...;leaf count`.

/// One distinct stack.
#[derive(Clone, Debug, PartialEq)]
pub struct FoldedStack {
    /// The process name.
    pub comm: String,
    /// Root first. Kernel frames keep their `_[k]`.
    pub frames: Vec<String>,
    /// The stack's weight.
    pub count: u64,
}

impl FoldedStack {
    fn parse(line: &str) -> Option<Self> {
        let (stack, count) = line.rsplit_once(' ')?;
        let mut parts = stack.split(';').map(str::to_owned);
        Some(Self { comm: parts.next()?, frames: parts.collect(), count: count.parse().ok()? })
    }

    /// Whether a frame has exactly this name.
    pub fn has(&self, frame: &str) -> bool {
        self.has_chain(&[frame])
    }

    /// Whether these frames occur in this order, root first, perhaps with others between them.
    pub fn has_chain(&self, chain: &[&str]) -> bool {
        let mut frames = self.frames.iter();
        chain.iter().all(|name| frames.any(|frame| frame == name))
    }

    /// The innermost frame.
    pub fn leaf(&self) -> &str {
        self.frames.last().map_or("", String::as_str)
    }
}

/// A profile. Its `Display` is the folded text again, for assertion messages.
#[derive(Clone, Debug)]
pub struct Folded {
    /// The stacks, in the order they came.
    pub stacks: Vec<FoldedStack>,
}

impl Folded {
    /// Parses folded text; panics on a line that is not.
    #[track_caller]
    pub fn parse(text: &str) -> Self {
        let parse = |line| FoldedStack::parse(line).unwrap_or_else(|| panic!("not folded: {line}"));
        Self { stacks: text.lines().map(parse).collect() }
    }

    /// The weight of all stacks.
    pub fn total(&self) -> u64 {
        self.count(|_| true)
    }

    /// The weight of the stacks that satisfy `predicate`.
    pub fn count(&self, predicate: impl Fn(&FoldedStack) -> bool) -> u64 {
        let chosen = self.stacks.iter().filter(|stack| predicate(stack));
        chosen.map(|stack| stack.count).sum()
    }

    /// Their share of the total; panics if the profile is empty.
    #[track_caller]
    pub fn share(&self, predicate: impl Fn(&FoldedStack) -> bool) -> f64 {
        assert!(self.total() > 0, "the profile is empty");
        self.count(predicate) as f64 / self.total() as f64
    }

    /// The profile of the stacks that satisfy `predicate`.
    pub fn filter(&self, predicate: impl Fn(&FoldedStack) -> bool) -> Self {
        let chosen = self.stacks.iter().filter(|stack| predicate(stack));
        Self { stacks: chosen.cloned().collect() }
    }
}

impl std::fmt::Display for Folded {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.stacks
            .iter()
            .try_for_each(|stack| writeln!(f, "{};{} {}", stack.comm, stack.frames.join(";"), stack.count))
    }
}
