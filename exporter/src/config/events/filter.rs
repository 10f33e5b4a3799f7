//! `where` expressions, in the syntax of ftrace's event filters.

use std::str::FromStr;

use pilotlight_bpf::events::MAX_TESTS;

use crate::{config::value::Span, model::text::printable};

const MAX_NESTING: usize = 32;

/// A parsed expression.
#[derive(Clone, Debug, PartialEq)]
pub struct Filter {
    /// As it was written.
    pub text: String,
    pub root: Expression,
}

/// A part of an expression.
#[derive(Clone, Debug, PartialEq)]
pub enum Expression {
    Compare(Comparison),
    Not(Box<Expression>),
    And(Box<Expression>, Box<Expression>),
    Or(Box<Expression>, Box<Expression>),
}

/// `field operator value`.
#[derive(Clone, Debug, PartialEq)]
pub struct Comparison {
    pub field: String,
    /// Whether the field has the suffix `.ustring`: it points to text in the running process.
    pub user_string: bool,
    pub operator: Operator,
    pub value: Value,
    /// Where the field and the value start in the text, in bytes.
    pub field_at: usize,
    pub value_at: usize,
}

/// How a field is compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    Equal,
    NotEqual,
    Less,
    AtMost,
    Greater,
    AtLeast,
    AnyBit,
    Glob,
}

const OPERATORS: [(&str, Operator); 8] = [
    ("==", Operator::Equal),
    ("!=", Operator::NotEqual),
    ("<=", Operator::AtMost),
    (">=", Operator::AtLeast),
    ("<", Operator::Less),
    (">", Operator::Greater),
    ("&", Operator::AnyBit),
    ("~", Operator::Glob),
];

/// What a field is compared with.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// From `i64::MIN` to `u64::MAX`.
    Number(i128),
    /// A number that was written with a unit of time, in nanoseconds.
    Time(i128),
    Text(String),
}

pub(super) fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_'
}

impl Filter {
    /// An error that points at the byte `at` of the expression.
    pub fn error_at(&self, at: usize, problem: &str) -> String {
        error_at(&self.text, at, problem)
    }
}

fn error_at(text: &str, at: usize, problem: &str) -> String {
    let before = text[..at].chars().count();
    let shown = printable(text.replace(char::is_whitespace, " ").as_bytes());
    format!("column {}: {problem}\n    {shown}\n    {}^", before + 1, " ".repeat(before))
}

impl FromStr for Filter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parser = Parser { text, at: 0, comparisons: 0 };
        let root = parser.alternatives(0)?;
        match parser.rest().chars().next() {
            None => Ok(Self { text: text.to_owned(), root }),
            Some(')') => parser.fail("this ) closes nothing"),
            Some(_) => parser.fail("expected && or ||"),
        }
    }
}

struct Parser<'a> {
    text: &'a str,
    at: usize,
    comparisons: usize,
}

impl<'a> Parser<'a> {
    /// Skips white space, and returns what is left.
    fn rest(&mut self) -> &'a str {
        let rest = self.text[self.at..].trim_start();
        self.at = self.text.len() - rest.len();
        rest
    }

    fn take(&mut self, token: &str) -> bool {
        let found = self.rest().starts_with(token);
        self.at += if found { token.len() } else { 0 };
        found
    }

    fn fail<T>(&self, problem: &str) -> Result<T, String> {
        Err(error_at(self.text, self.at, problem))
    }

    fn alternatives(&mut self, depth: usize) -> Result<Expression, String> {
        let mut left = self.conjunction(depth)?;
        while self.take("||") {
            left = Expression::Or(left.into(), self.conjunction(depth)?.into());
        }
        Ok(left)
    }

    fn conjunction(&mut self, depth: usize) -> Result<Expression, String> {
        let mut left = self.term(depth)?;
        while self.take("&&") {
            left = Expression::And(left.into(), self.term(depth)?.into());
        }
        Ok(left)
    }

    fn term(&mut self, depth: usize) -> Result<Expression, String> {
        if depth > MAX_NESTING {
            self.fail("the expression is nested too deeply")
        } else if self.take("!") {
            Ok(Expression::Not(self.term(depth + 1)?.into()))
        } else if self.take("(") {
            let inner = self.alternatives(depth + 1)?;
            if self.take(")") { Ok(inner) } else { self.fail("expected ), && or ||") }
        } else {
            self.comparison().map(Expression::Compare)
        }
    }

    fn comparison(&mut self) -> Result<Comparison, String> {
        let rest = self.rest();
        let field = &rest[..rest.bytes().take_while(|&byte| is_name_byte(byte)).count()];
        if field.is_empty() || field.starts_with(|first: char| first.is_ascii_digit()) {
            return self.fail("expected a field's name");
        }
        self.comparisons += 1;
        if self.comparisons > MAX_TESTS {
            return self.fail(&format!("a filter can have at most {MAX_TESTS} comparisons"));
        }
        let field_at = self.at;
        self.at += field.len();
        let user_string = self.take(".ustring");
        let operator = self.operator()?;
        self.rest();
        let value_at = self.at;
        let value = self.value(operator)?;
        Ok(Comparison { field: field.to_owned(), user_string, operator, value, field_at, value_at })
    }

    fn operator(&mut self) -> Result<Operator, String> {
        let rest = self.rest();
        match OPERATORS.iter().find(|(token, _)| rest.starts_with(token) && !rest.starts_with("&&")) {
            Some(&(token, operator)) => {
                self.at += token.len();
                Ok(operator)
            }
            None if rest.starts_with('=') => self.fail("write == to compare"),
            None => self.fail("expected one of == != < <= > >= & ~"),
        }
    }

    fn value(&mut self, operator: Operator) -> Result<Value, String> {
        let rest = self.rest();
        let word =
            rest.split(|c: char| c.is_whitespace() || "()&|=<>~\"'".contains(c)).next().unwrap_or_default();
        let (value, length) = match rest.chars().next() {
            Some(quote @ ('"' | '\'')) => match rest[1..].split_once(quote) {
                Some((inside, _)) => (Value::Text(inside.to_owned()), inside.len() + 2),
                None => return self.fail("this quote is not closed"),
            },
            _ if word.is_empty() => return self.fail("expected a number or a string"),
            Some('-' | '0'..='9') if operator != Operator::Glob => match quantity(word) {
                Some(quantity) => (quantity, word.len()),
                // An address, a device, or an error such as -ENOENT.
                None if word.contains(['.', ':']) || word.starts_with("-E") => {
                    (Value::Text(word.to_owned()), word.len())
                }
                None => return self.fail("this is not a 64-bit number; put a string in quotes"),
            },
            _ => (Value::Text(word.to_owned()), word.len()),
        };
        let compares_text =
            matches!(operator, Operator::Equal | Operator::NotEqual | Operator::Glob | Operator::AnyBit);
        if matches!(value, Value::Text(_)) && !compares_text {
            return self.fail("expected a number; strings compare only with ==, != and ~");
        }
        self.at += length;
        Ok(value)
    }
}

fn quantity(word: &str) -> Option<Value> {
    let time = || word.parse().ok().map(|Span(time)| Value::Time(time.as_nanos() as i128));
    number(word).map(Value::Number).or_else(time)
}

/// A number as C writes it: decimal, `0x` hexadecimal, or octal after a `0`.
pub fn number(word: &str) -> Option<i128> {
    let digits = word.strip_prefix('-').unwrap_or(word);
    let (digits, radix) = match digits.strip_prefix("0x").or(digits.strip_prefix("0X")) {
        Some(hexadecimal) => (hexadecimal, 16),
        None => (digits, if digits.starts_with('0') { 8 } else { 10 }),
    };
    let magnitude = i128::from(u64::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with('+'))?);
    let value = if word.starts_with('-') { -magnitude } else { magnitude };
    (value >= i64::MIN.into()).then_some(value)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn value_of(text: &str) -> Value {
        match text.parse::<Filter>().unwrap().root {
            Expression::Compare(comparison) => comparison.value,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn values_are_written_as_in_c() {
        assert_eq!(value_of("a == 0x1F"), Value::Number(31));
        assert_eq!(value_of("a&0644"), Value::Number(420));
        assert_eq!(value_of("a>1.5ms"), Value::Time(1_500_000));
        assert_eq!(value_of("a>-2"), Value::Number(-2));
        assert_eq!(value_of("a == 18446744073709551615"), Value::Number(u64::MAX.into()));
        assert_eq!(value_of("a ~ 'x && \"y\"'"), Value::Text("x && \"y\"".into()));
        assert_eq!(value_of("comm != bash"), Value::Text("bash".into()));
    }

    #[test]
    fn a_mistake_is_reported_at_its_column() {
        let cases = [
            ("", "column 1: expected a field"),
            ("id = 2", "column 4: write =="),
            ("id == ", "column 7: expected a number"),
            ("id == 2 id", "column 9: expected && or ||"),
            ("(id == 2", "column 9: expected )"),
            ("id == 2)", "column 8: this ) closes nothing"),
            ("a == \"é\" && b == \"x", "column 18: this quote is not closed"),
            ("id == 99999999999999999999", "column 7: this is not a 64-bit number"),
            ("id < abc", "column 6: expected a number"),
            ("id && 1", "column 4: expected one of"),
        ];
        for (text, expected) in cases {
            let error = text.parse::<Filter>().unwrap_err();
            assert!(error.starts_with(expected), "{text}: {error}");
        }
    }

    #[test]
    fn endless_nesting_is_refused_and_does_not_overflow_the_stack() {
        assert!("(!".repeat(100_000).parse::<Filter>().unwrap_err().contains("nested too deeply"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), ..ProptestConfig::default() })]

        #[test]
        fn any_text_parses_or_is_refused_at_one_of_its_columns(
            text in r#"(a|b_1|\.ustring|==|!=|<|>=|&|&&|\|\||~|!|\(|\)|"|'|-|0x|7|\s|\PC){0,14}"#,
        ) {
            if let Err(error) = text.parse::<Filter>() {
                let column = error.strip_prefix("column ").unwrap().split(':').next().unwrap();
                prop_assert!((1..=text.chars().count() + 1).contains(&column.parse().unwrap()));
            }
        }
    }
}
