//! Keeps secrets out of errors, whichever section worded them.

use super::document::{Kind, Node};

/// A key that holds one of these words holds secrets.
const SECRET_WORDS: [&str; 5] = ["header", "password", "token", "secret", "authorization"];
/// A shorter value would match ordinary words of the message.
const SHORTEST: usize = 4;

/// The start of a key's path, up to where a value may have run into it, as in `token:abc`.
pub fn shown_key(key: &str) -> String {
    let word = key.split([':', '=', ' ']).next().unwrap_or_default();
    let shown: String = word.chars().take(96).collect();
    if shown.len() == key.len() { shown } else { shown + "…" }
}

/// Replaces each secret of the document that the problem repeats.
pub fn hide(mut problem: String, root: &Node) -> String {
    visit(root, false, &mut |secret| {
        if secret.len() >= SHORTEST {
            let escaped = secret.escape_debug().to_string();
            problem = problem.replace(secret, "<hidden>").replace(&escaped, "<hidden>");
        }
    });
    problem
}

fn visit(node: &Node, is_secret: bool, found: &mut impl FnMut(&str)) {
    match &node.kind {
        Kind::Scalar { text, .. } if is_secret => found(text),
        Kind::Scalar { text, .. } => secrets_of_url(text).for_each(found),
        Kind::List(items) => items.iter().for_each(|item| visit(item, is_secret, found)),
        Kind::Map(entries) => {
            for entry in entries {
                let key = entry.key.to_lowercase();
                let names_secret =
                    !key.ends_with("_file") && SECRET_WORDS.iter().any(|word| key.contains(word));
                visit(&entry.value, is_secret || names_secret, found);
            }
        }
    }
}

/// A URL's `user:password` and its query.
fn secrets_of_url(text: &str) -> impl Iterator<Item = &str> {
    let after_scheme = text.split_once("://").map(|(_, rest)| rest);
    let login = after_scheme.unwrap_or(text).rsplit_once('@').map(|(login, _)| login);
    let query = after_scheme.and_then(|rest| rest.split_once('?')).map(|(_, query)| query);
    login.filter(|login| after_scheme.is_some() || login.contains(':')).into_iter().chain(query)
}
