//! The document as a tree with line numbers. Aliases and merge keys are resolved, within bounds.

use std::{collections::HashMap, rc::Rc};

use saphyr_parser::{Event, Parser, ScalarStyle, ScanError, StrInput};

use super::error::{Error, shown_key};

const MAX_DEPTH: usize = 32;
/// The most that a document may weigh with its aliases written out.
const MAX_WEIGHT: usize = 4 << 20;
/// What a node weighs besides its text.
const NODE_WEIGHT: usize = 32;

/// A value, and the line on which it starts.
#[derive(Debug)]
pub struct Node {
    pub line: usize,
    pub kind: Kind,
}

#[derive(Debug)]
pub enum Kind {
    /// `plain` if it is not quoted, so that it may stand for a number or for nothing.
    Scalar {
        text: String,
        plain: bool,
    },
    List(Vec<Rc<Node>>),
    Map(Vec<Entry>),
}

/// A key of a map, with its own line.
#[derive(Clone, Debug)]
pub struct Entry {
    pub key: Rc<str>,
    pub line: usize,
    pub value: Rc<Node>,
}

impl Node {
    /// Whether the value was left out.
    pub fn is_null(&self) -> bool {
        matches!(&self.kind, Kind::Scalar { text, plain: true }
            if matches!(text.as_str(), "" | "~" | "null" | "Null" | "NULL"))
    }

    /// The line of a path such as `probes[2].sample`, or of as much of it as the file has; else 0.
    pub fn line_of(&self, path: &str) -> usize {
        let step = match &self.kind {
            Kind::Scalar { .. } => None,
            Kind::List(items) => path.strip_prefix('[').and_then(|rest| {
                let (index, rest) = rest.split_once(']')?;
                let item = items.get(index.parse::<usize>().ok()?)?;
                Some((item.line, item, rest))
            }),
            // A key may itself hold dots, so the longest that fits is taken.
            Kind::Map(entries) => entries
                .iter()
                .filter_map(|entry| {
                    let rest = path.trim_start_matches('.').strip_prefix(&*entry.key)?;
                    (rest.is_empty() || rest.starts_with(['.', '['])).then_some((
                        entry.line,
                        &entry.value,
                        rest,
                    ))
                })
                .min_by_key(|(_, _, rest)| rest.len()),
        };
        step.map_or(0, |(line, node, rest)| match node.line_of(rest) {
            0 => line,
            deeper => deeper,
        })
    }
}

/// The path of a map's key.
pub fn child_path(path: &str, key: &str) -> String {
    if path.is_empty() { shown_key(key) } else { format!("{path}.{}", shown_key(key)) }
}

/// Parses the one document that `text` holds. Empty documents around it are passed over.
pub fn parse(text: &str) -> Result<Rc<Node>, Error> {
    let mut builder =
        Builder { text, parser: Parser::new_from_str(text), anchors: HashMap::new(), weight: 0, deepest: 0 };
    let mut root = Rc::new(Node { line: 0, kind: Kind::Scalar { text: String::new(), plain: true } });
    loop {
        match builder.next("")? {
            (Event::StreamEnd, _) => return Ok(root),
            (Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd, _) => {}
            (event, line) => match builder.node(event, line, "", 0)? {
                document if document.is_null() => {}
                document if root.is_null() => root = document,
                _ => {
                    let problem = "a second document starts here; remove the `---` above it";
                    return Err(Error::new(problem).at(line, ""));
                }
            },
        }
    }
}

struct Anchor {
    node: Rc<Node>,
    weight: usize,
    height: usize,
}

struct Builder<'a> {
    text: &'a str,
    parser: Parser<'a, StrInput<'a>>,
    anchors: HashMap<usize, Anchor>,
    weight: usize,
    /// The greatest depth reached within the node that is being built.
    deepest: usize,
}

impl<'a> Builder<'a> {
    fn next(&mut self, path: &str) -> Result<(Event<'a>, usize), Error> {
        match self.parser.next_event() {
            Some(Ok((event, span))) => Ok((event, span.start.line())),
            Some(Err(error)) => Err(syntax_error(self.text, &error).at(error.marker().line(), path)),
            None => Err(Error::new("the file ends too soon; check that it was saved whole")),
        }
    }

    fn grow(&mut self, weight: usize, depth: usize, line: usize) -> Result<(), Error> {
        self.weight += weight;
        self.deepest = self.deepest.max(depth);
        let problem = if depth > MAX_DEPTH {
            format!("nested more than {MAX_DEPTH} levels deep; no setting needs that, so check the brackets")
        } else if self.weight > MAX_WEIGHT {
            "the document holds too many values once its aliases are written out; use fewer".to_owned()
        } else {
            return Ok(());
        };
        Err(Error::new(problem).at(line, ""))
    }

    fn node(&mut self, event: Event<'a>, line: usize, path: &str, depth: usize) -> Result<Rc<Node>, Error> {
        let (weight_before, deepest_outside) = (self.weight, std::mem::take(&mut self.deepest));
        self.grow(NODE_WEIGHT, depth, line)?;
        let new = |kind| Rc::new(Node { line, kind });
        let (node, anchor) = match event {
            Event::Scalar(text, style, anchor, tag) => {
                if tag.as_ref().is_some_and(|tag| !tag.is_yaml_core_schema()) {
                    let problem = "YAML reads a leading `!` as a tag; put the value in quotes";
                    return Err(Error::new(problem).at(line, path));
                }
                self.grow(text.len(), depth, line)?;
                let plain = style == ScalarStyle::Plain && tag.is_none_or(|tag| tag.suffix != "str");
                (new(Kind::Scalar { text: text.into_owned(), plain }), anchor)
            }
            Event::SequenceStart(anchor, _) => (new(self.list(path, depth)?), anchor),
            Event::MappingStart(anchor, _) => (new(self.map(path, depth)?), anchor),
            Event::Alias(id) => (self.alias(id, line, path, depth)?, 0),
            _ => return Err(Error::new("a value is missing; add it").at(line, path)),
        };
        if anchor != 0 {
            let (weight, height) = (self.weight - weight_before, self.deepest - depth);
            self.anchors.insert(anchor, Anchor { node: node.clone(), weight, height });
        }
        self.deepest = self.deepest.max(deepest_outside);
        Ok(node)
    }

    fn alias(&mut self, id: usize, line: usize, path: &str, depth: usize) -> Result<Rc<Node>, Error> {
        let Some(Anchor { node, weight, height }) = self.anchors.get(&id) else {
            return Err(Error::new("this alias is inside its own anchor; move it out").at(line, path));
        };
        let node = node.clone();
        self.grow(*weight, depth + height, line)?;
        Ok(node)
    }

    fn list(&mut self, path: &str, depth: usize) -> Result<Kind, Error> {
        let mut items = Vec::new();
        loop {
            let item = match self.next(path)? {
                (Event::SequenceEnd, _) => return Ok(Kind::List(items)),
                (event, line) => self.node(event, line, &format!("{path}[{}]", items.len()), depth + 1)?,
            };
            // A bare dash is what is left of an item that was commented out.
            if !matches!(&item.kind, Kind::Scalar { text, plain: true } if text.is_empty() || text == "~") {
                items.push(item);
            }
        }
    }

    fn map(&mut self, path: &str, depth: usize) -> Result<Kind, Error> {
        let (mut entries, mut merged) = (Vec::new(), Vec::new());
        let mut lines: HashMap<Rc<str>, usize> = HashMap::new();
        loop {
            let (key, line) = match self.next(path)? {
                (Event::MappingEnd, _) => break,
                (event, line) => (self.node(event, line, path, depth + 1)?, line),
            };
            let Kind::Scalar { text, plain } = &key.kind else {
                let problem = "a key must be a name; fill in any {{ template }}, or put the value in quotes";
                return Err(Error::new(problem).at(line, path));
            };
            let (key, path) = (Rc::<str>::from(text.as_str()), child_path(path, text));
            let (event, value_line) = self.next(&path)?;
            let value = self.node(event, value_line, &path, depth + 1)?;
            if *plain && text == "<<" {
                merge_sources(&value, &mut merged).map_err(|error| error.at(line, &path))?;
            } else if let Some(first) = lines.insert(key.clone(), line) {
                let problem = format!("this key is also on line {first}; keep one, or join the two");
                return Err(Error::new(problem).at(line, &path));
            } else {
                entries.push(Entry { key, line, value });
            }
        }
        // A map's own keys win over merged ones, and earlier merges over later.
        entries.extend(merged.into_iter().filter(|entry| lines.insert(entry.key.clone(), 0).is_none()));
        Ok(Kind::Map(entries))
    }
}

fn merge_sources(value: &Node, merged: &mut Vec<Entry>) -> Result<(), Error> {
    match &value.kind {
        Kind::Map(entries) => merged.extend_from_slice(entries),
        Kind::List(items) => items.iter().try_for_each(|item| merge_sources(item, merged))?,
        Kind::Scalar { .. } => {
            return Err(Error::new("only keys and values can be merged; write `<<: *name`"));
        }
    }
    Ok(())
}

/// The parser's complaint with a likely fix. The line is never quoted, since it may hold a secret.
fn syntax_error(text: &str, error: &ScanError) -> Error {
    let above =
        |lines: usize| text.lines().nth(error.marker().line().saturating_sub(lines + 1)).unwrap_or_default();
    let line = above(0);
    let indentation = &line[..line.len() - line.trim_start().len()];
    let fix = if error.info().contains("recursion limit") {
        "it is nested too deep, so check the brackets"
    } else if line.contains('\u{a0}') || above(1).contains('\u{a0}') {
        "there is a no-break space here or on the line above; type a plain one"
    } else if indentation.contains(|c| c != ' ') {
        "indent with spaces, not tabs"
    } else if line.starts_with("```") {
        "remove the Markdown fence"
    } else if error.info().contains("anchor") || error.info().contains("alias") {
        "define an anchor with `&name` before `*name`, and quote a value that starts with `*` or `&`"
    } else if line.contains("]:") {
        "put an IPv6 address in quotes"
    } else {
        "check the indentation, quotes and brackets here and on the line above"
    };
    Error::new(format!("not valid YAML ({}); {fix}", error.info()))
}
