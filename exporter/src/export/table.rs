//! The de-duplicated tables that profile formats refer into.

use std::hash::Hash;

use rustc_hash::FxHashMap;

/// Rows in order of first use, each found again by a key.
pub struct Table<K, Row> {
    indices: FxHashMap<K, usize>,
    /// Those that have not been taken away.
    pub rows: Vec<Row>,
}

impl<K, Row> Default for Table<K, Row> {
    fn default() -> Self {
        Self { indices: FxHashMap::default(), rows: Vec::new() }
    }
}

impl<K: Hash + Eq, Row> Table<K, Row> {
    /// The index of the row with this key.
    pub fn find(&self, key: &K) -> Option<usize> {
        self.indices.get(key).copied()
    }

    /// Appends the row of a new key, and returns its index.
    pub fn add(&mut self, key: K, row: Row) -> usize {
        let index = self.next_index();
        self.indices.insert(key, index);
        self.rows.push(row);
        index
    }

    /// The index that the next row gets.
    pub fn next_index(&self) -> usize {
        self.indices.len()
    }

    /// The index of the row with this key, which `make` makes from its index if it is new.
    pub fn intern(&mut self, key: K, make: impl FnOnce(usize) -> Row) -> usize {
        self.find(&key).unwrap_or_else(|| self.add(key, make(self.next_index())))
    }
}

/// A string table whose first entry is empty, as pprof and OTLP require.
pub struct Strings<'a>(Table<&'a str, String>);

impl Default for Strings<'_> {
    fn default() -> Self {
        let mut strings = Self(Table::default());
        strings.index("");
        strings
    }
}

impl<'a> Strings<'a> {
    /// The index of `text`.
    pub fn index(&mut self, text: &'a str) -> i32 {
        self.0.intern(text, |_| text.to_owned()) as i32
    }

    /// Takes away the strings so far, in order of index. They keep their indices.
    pub fn take_rows(&mut self) -> Vec<String> {
        std::mem::take(&mut self.0.rows)
    }
}
