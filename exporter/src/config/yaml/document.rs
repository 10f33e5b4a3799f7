//! The file as `serde_yaml` parses it, with aliases and merge keys written out, within bounds.
//!
//! `serde_yaml::Value` would not do: it has no bound on aliases, and turns the label `1.10` into 1.1.
//! So one pass finds the scalars that are more than text, and a second asks how they are spelt.
//! Only errors carry a position, so a line is found by one more pass that fails at the node.

use std::{collections::HashMap, fmt};

use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, VariantAccess, Visitor};

use super::{
    Mistake, dialect,
    limits::{self, MAX_DEPTH, MAX_WEIGHT, NODE_WEIGHT, TOO_DEEP, TOO_HEAVY},
};

pub struct Document {
    text: String,
    pub root: Node,
}

/// A value. Nodes and keys are numbered in the order in which a pass meets them.
pub struct Node {
    pub id: usize,
    pub kind: Kind,
}

pub enum Kind {
    /// As it is spelt. Unless `is_text`, YAML takes it for a number, a switch or nothing.
    Scalar {
        text: String,
        is_text: bool,
    },
    List(Vec<Node>),
    Map(Vec<Entry>),
}

pub struct Entry {
    pub key: String,
    id: usize,
    pub value: Node,
}

impl Node {
    /// Whether the value was left out.
    pub fn is_null(&self) -> bool {
        self.is_word(&["", "~", "null", "Null", "NULL"])
    }

    fn is_word(&self, words: &[&str]) -> bool {
        matches!(&self.kind, Kind::Scalar { text, is_text: false } if words.contains(&text.as_str()))
    }

    /// The key or item at a path such as `probes[2].sample`, or at as much of it as the file has.
    fn find(&self, path: &str) -> Option<usize> {
        let (id, node, rest) = match &self.kind {
            Kind::Scalar { .. } => return None,
            Kind::List(items) => {
                let (index, rest) = path.strip_prefix('[')?.split_once(']')?;
                items.get(index.parse::<usize>().ok()?).map(|item| (item.id, item, rest))?
            }
            // A key may itself hold dots, so the longest that fits is taken.
            Kind::Map(entries) => (entries.iter())
                .filter_map(|it| {
                    Some((it.id, &it.value, path.trim_start_matches('.').strip_prefix(&it.key)?))
                })
                .filter(|(_, _, rest)| rest.is_empty() || rest.starts_with(['.', '[']))
                .min_by_key(|(_, _, rest)| rest.len())?,
        };
        node.find(rest).or(Some(id))
    }
}

impl Document {
    /// Parses the one document that `text` holds. Empty documents around it are passed over.
    pub(super) fn parse(text: String) -> Result<Self, Mistake> {
        limits::check_brackets(&text)?;
        let plain = (!dialect::may_be_misread(&text)).then(|| Self::read(&text));
        match plain {
            Some(Ok(root)) => Ok(Self { text, root }),
            Some(Err(mistake)) if !mistake.invalid.problem.starts_with(dialect::BAD_SYNTAX) => Err(mistake),
            _ => dialect::translate(&text).and_then(|text| Ok(Self { root: Self::read(&text)?, text })),
        }
    }

    fn read(text: &str) -> Result<Node, Mistake> {
        limits::check_in_pieces(text, |start| Pass::over(start).run().err())?;
        let mut first = Pass::over(text);
        first.run()?;
        Pass { words: first.words, ..Pass::over(text) }.run()
    }

    /// The line of a key's path; 0 if the file has none of it.
    pub fn line_of(&self, path: &str) -> usize {
        let id = if path.is_empty() { Some(self.root.id) } else { self.root.find(path) };
        id.map_or(0, |id| position(&self.text, id).0)
    }

    /// Whether a scalar is in quotes, or in any other form that makes it one value. It takes a pass.
    pub fn is_quoted(&self, node: &Node) -> bool {
        let mut words = self.text[position(&self.text, node.id).1..].split_whitespace();
        words
            .find(|word| !word.starts_with('&'))
            .is_some_and(|word| word.starts_with(['"', '\'', '|', '>', '!']))
    }
}

/// The line and the offset at which a node starts.
fn position(text: &str, id: usize) -> (usize, usize) {
    let mut pass = Pass { stop_at: id, ..Pass::over(text) };
    let mut documents = serde_yaml::Deserializer::from_str(text);
    let error = documents.find_map(|document| pass.value().deserialize(document).err());
    error.and_then(|error| error.location()).map_or((0, 0), |place| (place.line(), place.index()))
}

#[derive(Default)]
struct Pass<'a> {
    text: &'a str,
    /// The sorted IDs of the scalars that are more than text.
    words: Vec<usize>,
    stop_at: usize,
    last_id: usize,
    depth: usize,
    weight: usize,
    path: String,
    /// Why the pass ended, if the reason is ours and not the parser's.
    mistake: Option<Mistake>,
}

impl<'a> Pass<'a> {
    fn over(text: &'a str) -> Self {
        Self { text, ..Self::default() }
    }

    fn run(&mut self) -> Result<Node, Mistake> {
        let mut root = Node { id: 0, kind: Kind::Scalar { text: String::new(), is_text: false } };
        for document in serde_yaml::Deserializer::from_str(self.text) {
            let node = self.value().deserialize(document).map_err(|error| self.explain(&error))?;
            if root.is_null() {
                root = node;
            } else if !node.is_null() {
                let problem = "a second document starts here; remove the `---` above it";
                return Err(Mistake::new(position(self.text, node.id).0, "", problem));
            }
        }
        Ok(root)
    }

    fn value(&mut self) -> Next<'_, 'a> {
        Next { pass: self, is_key: false }
    }

    fn explain(&mut self, error: &serde_yaml::Error) -> Mistake {
        let line = error.location().map_or(0, |place| place.line());
        self.mistake.take().unwrap_or_else(|| match error.to_string() {
            message if message.starts_with("repetition limit") => Mistake::new(line, "", TOO_HEAVY),
            message => Mistake::new(line, &self.path, dialect::advice(self.text, line, &message)),
        })
    }

    fn refuse<E: de::Error>(&mut self, id: usize, problem: &str) -> E {
        self.mistake = Some(Mistake::new(position(self.text, id).0, &self.path, problem));
        E::custom("refused")
    }

    fn scalar(&mut self, text: &str, is_text: bool) -> Kind {
        self.weight += text.len();
        Kind::Scalar { text: text.chars().map(dialect::unescape).collect(), is_text }
    }

    fn word<E>(&mut self, stand_in: &str) -> Result<Kind, E> {
        self.words.push(self.last_id);
        Ok(self.scalar(stand_in, false))
    }
}

/// The next node of a pass.
struct Next<'p, 'a> {
    pass: &'p mut Pass<'a>,
    is_key: bool,
}

impl<'de> DeserializeSeed<'de> for Next<'_, '_> {
    type Value = Node;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<Node, D::Error> {
        let pass = self.pass;
        (pass.last_id, pass.weight) = (pass.last_id + 1, pass.weight + NODE_WEIGHT);
        let id = pass.last_id;
        if id != pass.stop_at && (pass.depth > MAX_DEPTH || pass.weight > MAX_WEIGHT) {
            pass.path.clear();
            return Err(pass.refuse(id, if pass.depth > MAX_DEPTH { TOO_DEEP } else { TOO_HEAVY }));
        }
        pass.depth += 1;
        let kind = if id == pass.stop_at {
            from.deserialize_any(Stop)
        } else if self.is_key || pass.words.binary_search(&id).is_ok() {
            from.deserialize_str(&mut *pass)
        } else {
            from.deserialize_any(&mut *pass)
        }?;
        pass.depth -= 1;
        Ok(Node { id, kind })
    }
}

/// Accepts nothing, so that the parser says where it is.
struct Stop;

impl Visitor<'_> for Stop {
    type Value = Kind;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("nothing")
    }
}

macro_rules! words {
    ($($method:ident $type:ty),*) => {$(
        fn $method<E>(self, _: $type) -> Result<Kind, E> {
            self.word("0")
        }
    )*};
}

impl<'de> Visitor<'de> for &mut Pass<'_> {
    type Value = Kind;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a name")
    }

    words!(visit_bool bool, visit_i64 i64, visit_u64 u64, visit_i128 i128, visit_u128 u128, visit_f64 f64);

    fn visit_unit<E>(self) -> Result<Kind, E> {
        self.word("")
    }

    /// A file without any document.
    fn visit_none<E>(self) -> Result<Kind, E> {
        Ok(self.scalar("", false))
    }

    fn visit_str<E>(self, text: &str) -> Result<Kind, E> {
        Ok(self.scalar(text, self.words.binary_search(&self.last_id).is_err()))
    }

    fn visit_enum<A: de::EnumAccess<'de>>(self, tagged: A) -> Result<Kind, A::Error> {
        let (id, (IgnoredAny, content)) = (self.last_id, tagged.variant()?);
        match content.newtype_variant_seed(self.value())?.kind {
            Kind::Scalar { .. } => {
                Err(self.refuse(id, "YAML reads a leading `!` as a tag; put the value in quotes"))
            }
            collection => Ok(collection),
        }
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut from: A) -> Result<Kind, A::Error> {
        let (mut items, outer) = (Vec::new(), self.path.len());
        loop {
            self.path += &format!("[{}]", items.len());
            let item = from.next_element_seed(self.value())?;
            self.path.truncate(outer);
            match item {
                None => return Ok(Kind::List(items)),
                // A bare dash is what is left of an item that was commented out.
                Some(item) if item.is_word(&["", "~"]) => {}
                Some(item) => items.push(item),
            }
        }
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut from: A) -> Result<Kind, A::Error> {
        let (mut entries, mut merged, mut ids, outer) =
            (Vec::new(), Vec::new(), HashMap::new(), self.path.len());
        while let Some(Node { id, kind: Kind::Scalar { text: key, .. } }) =
            from.next_key_seed(Next { pass: self, is_key: true })?
        {
            self.path.extend([if outer == 0 { "" } else { "." }, &key]);
            let value = from.next_value_seed(self.value())?;
            if key == "<<" {
                let problem = "only keys and values can be merged; write `<<: *name`";
                merge(value, &mut merged).ok_or_else(|| self.refuse(id, problem))?;
            } else if let Some(first) = ids.insert(key.clone(), id) {
                let line = position(self.text, first).0;
                return Err(
                    self.refuse(id, &format!("this key is also on line {line}; keep one, or join the two"))
                );
            } else {
                entries.push(Entry { key, id, value });
            }
            self.path.truncate(outer);
        }
        // A map's own keys win over merged ones, and earlier merges over later.
        entries.extend(merged.into_iter().filter(|entry| ids.insert(entry.key.clone(), 0).is_none()));
        Ok(Kind::Map(entries))
    }
}

fn merge(source: Node, merged: &mut Vec<Entry>) -> Option<()> {
    match source.kind {
        Kind::Map(entries) => merged.extend(entries),
        Kind::List(items) => items.into_iter().try_for_each(|item| merge(item, merged))?,
        Kind::Scalar { .. } => return None,
    }
    Some(())
}
