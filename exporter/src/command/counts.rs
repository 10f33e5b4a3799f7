//! How the commands that count print their results.

use serde_json::{Map, Value, json};

use crate::{export::lines::aligned, model::Labels};

/// The packets or events with one set of labels.
pub struct Count<'a> {
    pub labels: &'a Labels,
    pub count: u64,
    pub per_second: f64,
}

/// The formats of a [`Summary`].
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// The result of a run.
pub struct Summary<'a> {
    /// What was counted, in the plural: the key of the counts in JSON.
    pub counted: &'a str,
    pub seconds: f64,
    pub estimated: bool,
    /// The labels that the table shows.
    pub columns: &'a [&'a str],
    pub counts: Vec<Count<'a>>,
    /// Folded, if they were asked for.
    pub stacks: Option<String>,
}

/// A line for each count, under a line of titles.
pub fn table(columns: &[&str], counts: &[Count]) -> String {
    let titles = columns.iter().map(|name| name.trim_start_matches("field_").to_uppercase());
    let mut rows = vec![["COUNT".into(), "PER SECOND".into()].into_iter().chain(titles).collect()];
    for Count { labels, count, per_second } in counts {
        let absent = if labels.get("overflow").is_empty() { "-" } else { "(overflow)" };
        let value = |name: &&str| {
            [labels.get(&format!("{name}_name")), labels.get(name)]
                .into_iter()
                .find(|value| !value.is_empty())
        };
        let values = columns.iter().map(value);
        let figures = [count.to_string(), format!("{per_second:.1}")];
        rows.push(
            figures.into_iter().chain(values.map(|value| value.unwrap_or(absent).to_owned())).collect(),
        );
    }
    aligned(&rows, 2)
}

impl Summary<'_> {
    pub fn encode(&self, format: Format) -> String {
        match format {
            Format::Text => {
                let stacks = self.stacks.as_ref().map(|stacks| format!("\n{stacks}"));
                table(self.columns, &self.counts) + &stacks.unwrap_or_default()
            }
            Format::Json => format!("{}\n", self.to_json()),
        }
    }

    fn to_json(&self) -> Value {
        let row = |Count { labels, count, .. }: &Count| {
            let mut row: Map<_, _> =
                labels.iter().map(|(name, value)| (name.to_owned(), value.into())).collect();
            row.insert("count".into(), (*count).into());
            row
        };
        let rows: Vec<_> = self.counts.iter().map(row).collect();
        let mut result = json!({"seconds": self.seconds, "estimated": self.estimated, self.counted: rows});
        if let Some(stacks) = &self.stacks {
            let stack =
                |(frames, count): (&str, &str)| json!({"stack": frames, "count": count.parse::<u64>().ok()});
            result["stacks"] = stacks.lines().filter_map(|line| line.rsplit_once(' ')).map(stack).collect();
        }
        result
    }
}
