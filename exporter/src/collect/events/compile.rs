//! Turns a filter and a list of keys into the rule that the kernel runs for one event.

use pilotlight_bpf::events::{self, ACCEPT, Field, MAX_TESTS, Operation, REJECT, Rule, Storage, Test};

use super::{
    catalog::Declared,
    meaning::Meaning,
    spelled::{self, FindCode},
};
use crate::{
    config::events::filter::{Comparison, Expression, Filter, Operator, Value},
    model::glob::{Glob, MAX_ITEMS},
};

/// The names that every event has, as in ftrace. An event's own field of that name comes first.
pub const COMMON_FIELDS: [(&str, Storage); 7] = [
    ("comm", Storage::Comm),
    ("COMM", Storage::Comm),
    ("common_comm", Storage::Comm),
    ("cpu", Storage::Cpu),
    ("CPU", Storage::Cpu),
    ("common_cpu", Storage::Cpu),
    ("common_pid", Storage::Tid),
];

/// Why an event has no rule.
#[derive(Debug, PartialEq)]
pub enum Unfit {
    /// It has no field of this name; `at` is the name's place in the filter, if it is there.
    Lacks { field: String, at: Option<usize> },
    /// The field cannot be used so.
    Misused(String),
}

/// What a key of `by` stands for, unless it is a field of the event.
pub fn ambient_key(key: &str) -> Option<Storage> {
    match key {
        "comm" => Some(Storage::Comm),
        "cpu" => Some(Storage::Cpu),
        "pod" => Some(Storage::Cgroup),
        _ => None,
    }
}

/// The field that a key of `by` names. `field_comm` is the event's own `comm`.
pub fn key_field(key: &str) -> &str {
    key.strip_prefix("field_").unwrap_or(key)
}

/// Compiles the rules of one entry's events, which share their globs.
pub struct Compiler<'a> {
    pub filter: Option<&'a Filter>,
    pub by: &'a [String],
    pub globs: Vec<events::Glob>,
    pub code: FindCode<'a>,
}

/// One event's fields.
#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub fields: &'a [Declared],
    /// Whether it is a system call's, whose pointers lead into the process.
    pub of_syscall: bool,
}

impl<'a> Record<'a> {
    /// What a field stands for.
    pub fn meaning(self, name: &str) -> Meaning {
        self.declared(name).map(|own| own.meaning.clone()).unwrap_or_default()
    }

    fn declared(self, name: &str) -> Option<&'a Declared> {
        self.fields.iter().find(|own| own.name == name)
    }

    fn find(self, name: &str, at: Option<usize>) -> Result<Field, Unfit> {
        let Some(declared) = self.declared(name) else {
            let common = COMMON_FIELDS.iter().find(|(own, _)| *own == name);
            return common
                .map(|&(_, storage)| Field::ambient(storage))
                .ok_or(Unfit::Lacks { field: name.into(), at });
        };
        match declared.field {
            Some(field) if self.of_syscall && field.storage == Storage::KernelString => {
                Ok(Field { storage: Storage::UserString, ..field })
            }
            Some(field) => Ok(field),
            None => {
                Err(Unfit::Misused(format!("{name} is {}, neither a number nor a string", declared.c_type)))
            }
        }
    }
}

/// An expression in the terms of the program.
pub enum Condition {
    Test(Field, Operation, u64),
    Not(Box<Condition>),
    And(Box<Condition>, Box<Condition>),
    Or(Box<Condition>, Box<Condition>),
}

impl Condition {
    fn tests(&self) -> usize {
        match self {
            Self::Test(..) => 1,
            Self::Not(inner) => inner.tests(),
            Self::And(left, right) | Self::Or(left, right) => left.tests() + right.tests(),
        }
    }

    /// Appends tests that go on to `yes` if it holds, and else to `no`.
    fn emit(&self, (yes, no): (u16, u16), tests: &mut Vec<Test>) {
        match self {
            &Self::Test(field, operation, value) => {
                tests.push(Test { field, operation, value, if_true: yes, if_false: no })
            }
            Self::Not(inner) => inner.emit((no, yes), tests),
            Self::And(left, right) | Self::Or(left, right) => {
                let second = (tests.len() + left.tests()) as u16;
                left.emit(if matches!(self, Self::And(..)) { (second, no) } else { (yes, second) }, tests);
                right.emit((yes, no), tests);
            }
        }
    }
}

impl Compiler<'_> {
    /// The rule of an event with these fields.
    pub fn rule(&mut self, record: Record<'_>) -> Result<Rule, Unfit> {
        let mut rule = Rule::default();
        if let Some(filter) = self.filter {
            let condition = self.condition(&filter.root, record)?;
            if condition.tests() > MAX_TESTS {
                let problem = format!(
                    "its names and addresses take {} comparisons, and a filter can have {MAX_TESTS}",
                    condition.tests()
                );
                return Err(Unfit::Misused(filter.error_at(0, &problem)));
            }
            condition.emit((ACCEPT, REJECT), &mut rule.tests);
        }
        for key in self.by {
            rule.keys.push(match ambient_key(key) {
                Some(storage) => Field::ambient(storage),
                None => record.find(key_field(key), None)?,
            });
        }
        Ok(rule)
    }

    fn condition(&mut self, expression: &Expression, record: Record<'_>) -> Result<Condition, Unfit> {
        let mut part = |part: &Expression| self.condition(part, record).map(Box::new);
        Ok(match expression {
            Expression::Not(inner) => Condition::Not(part(inner)?),
            Expression::And(left, right) => Condition::And(part(left)?, part(right)?),
            Expression::Or(left, right) => Condition::Or(part(left)?, part(right)?),
            Expression::Compare(comparison) => self.comparison(comparison, record)?,
        })
    }

    fn comparison(&mut self, comparison: &Comparison, record: Record<'_>) -> Result<Condition, Unfit> {
        let Comparison { field: name, operator, user_string, .. } = comparison;
        let mut field = record.find(name, Some(comparison.field_at))?;
        let made = match &comparison.value {
            Value::Time(_) if !(record.of_syscall && name == "duration") => {
                Err(format!("{name} takes no unit; only the duration of a traced system call does"))
            }
            Value::Text(_)
                if !user_string
                    && record.declared(name).is_some_and(|own| own.c_type == "struct sockaddr *") =>
            {
                Err(format!(
                    "{name} is a pointer that a filter cannot follow; filter sock:inet_sock_set_state by daddr instead"
                ))
            }
            Value::Text(text) if !field.storage.is_text() && !user_string => {
                let made = spelled::condition(field, &record.meaning(name), *operator, text, self.code);
                made.map(|condition| (condition, *operator == Operator::NotEqual))
                    .map_err(|problem| format!("{name} {problem}"))
            }
            _ => self
                .operation(comparison, &mut field)
                .map(|(operation, value, negated)| (Condition::Test(field, operation, value), negated)),
        };
        let (condition, negated) = made.map_err(|problem| {
            Unfit::Misused(
                self.filter.map(|filter| filter.error_at(comparison.value_at, &problem)).unwrap_or(problem),
            )
        })?;
        Ok(if negated { Condition::Not(condition.into()) } else { condition })
    }

    /// The operation, its value, and whether its result is to be negated.
    fn operation(
        &mut self,
        comparison: &Comparison,
        field: &mut Field,
    ) -> Result<(Operation, u64, bool), String> {
        let Comparison { field: name, operator, .. } = comparison;
        let is_pointer = matches!(field.storage, Storage::KernelString | Storage::UserString);
        if comparison.user_string {
            if !is_pointer && (field.storage, field.size) != (Storage::Unsigned, 8) {
                return Err(format!("{name} is not a pointer, so it cannot take .ustring"));
            }
            field.storage = Storage::UserString;
        } else if is_pointer && matches!(comparison.value, Value::Number(_)) {
            field.storage = Storage::Unsigned;
        }
        match (&comparison.value, field.storage.is_text()) {
            (Value::Number(_), true) => Err(format!("{name} is a string; put the value in quotes")),
            (Value::Number(_), _) if field.storage == Storage::Bytes => {
                Err(format!("{name} is an address, and no number"))
            }
            (Value::Text(_), _) if *operator == Operator::AnyBit => {
                Err("strings compare only with ==, != and ~".into())
            }
            (Value::Text(text), _) => {
                let (glob, negated) = match (operator, text.strip_prefix('!')) {
                    (Operator::Glob, Some(rest)) => (Glob::parse(rest), true),
                    (Operator::Glob, None) => (Glob::parse(text), false),
                    _ => (Glob::literal(text), *operator == Operator::NotEqual),
                };
                let automaton = glob.automaton().ok_or_else(|| {
                    format!(
                        "a string can have at most {MAX_ITEMS} characters; match a part of it with ~ and *"
                    )
                })?;
                let index = self.globs.iter().position(|own| *own == automaton).unwrap_or_else(|| {
                    self.globs.push(automaton);
                    self.globs.len() - 1
                });
                Ok((Operation::Glob, index as u64, negated))
            }
            (Value::Number(number) | Value::Time(number), _) => {
                let value =
                    fit(*number, *field).ok_or_else(|| format!("this is out of the range of {name}"))?;
                Ok(match operator {
                    Operator::Equal | Operator::Glob => (Operation::Equal, value, false),
                    Operator::NotEqual => (Operation::Equal, value, true),
                    Operator::Less => (Operation::Less, value, false),
                    Operator::AtLeast => (Operation::Less, value, true),
                    Operator::Greater => (Operation::Greater, value, false),
                    Operator::AtMost => (Operation::Greater, value, true),
                    Operator::AnyBit => (Operation::AnyBit, value, false),
                })
            }
        }
    }
}

/// A number as the program would read it from this field. As in C, a signed field takes its
/// unsigned spelling too, such as the mask `0x80000000`.
fn fit(number: i128, field: Field) -> Option<u64> {
    let (bits, signed) = (field.size * 8, field.storage == Storage::Signed);
    let least = if signed { -(1 << (bits - 1)) } else { 0 };
    let unused = 64 - bits;
    let value = if signed { ((number as i64) << unused >> unused) as u64 } else { number as u64 };
    (least..1 << bits).contains(&number).then_some(value)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::{super::catalog::parse_format, *};

    const FORMAT: &str = "field:int a; offset:8; size:4; signed:1;
        field:long b; offset:16; size:8; signed:1;
        field:u8 small; offset:24; size:1; signed:0;
        field:char name[16]; offset:32; size:16; signed:0;";

    fn compile(text: &str) -> Result<Rule, Unfit> {
        let filter = text.parse().map_err(Unfit::Misused)?;
        let mut compiler =
            Compiler { filter: Some(&filter), by: &[], globs: Vec::new(), code: &|_| Ok(Vec::new()) };
        compiler.rule(Record { fields: &parse_format(FORMAT), of_syscall: false })
    }

    fn passes(rule: &Rule, a: i64, b: i64) -> bool {
        let mut next = 0;
        while let Some(test) = rule.tests.get(usize::from(next)) {
            let (field, value) = (if test.field.offset == 8 { a } else { b }, test.value as i64);
            let holds = match test.operation {
                Operation::Equal => field == value,
                Operation::Less => field < value,
                Operation::Greater => field > value,
                Operation::AnyBit => field & value != 0,
                Operation::Glob => unreachable!(),
            };
            let following = if holds { test.if_true } else { test.if_false };
            assert!(following > next, "tests lead only forward");
            next = following;
        }
        next == ACCEPT
    }

    /// An expression with no needless parentheses, how tightly it binds, and its truth for a = -1, b = 2.
    fn expressions() -> impl Strategy<Value = (String, u8, bool)> {
        let leaf = (any::<bool>(), 0..7usize, -3..4i64, " ?").prop_map(|(first, operator, value, gap)| {
            let (name, own) = if first { ("a", -1) } else { ("b", 2) };
            let truths = [own == value, own != value, own < value, own <= value, own > value, own >= value];
            let token = ["==", "!=", "<", "<=", ">", ">=", "&"][operator];
            (
                format!("{name}{gap}{token}{gap}{value}"),
                2,
                *truths.get(operator).unwrap_or(&(own & value != 0)),
            )
        });
        let within = |(text, binds, _): &(String, u8, bool), least| {
            if *binds < least { format!("({text})") } else { text.clone() }
        };
        leaf.prop_recursive(4, 16, 2, move |inner| {
            (inner.clone(), inner, 0..3).prop_map(move |(left, right, kind)| match kind {
                0 => (format!("{} || {}", left.0, right.0), 0, left.2 || right.2),
                1 => (format!("{}&&{}", within(&left, 1), within(&right, 1)), 1, left.2 && right.2),
                _ => (format!("!{}", within(&left, 2)), 2, !left.2),
            })
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), ..ProptestConfig::default() })]

        #[test]
        fn a_compiled_filter_means_what_rust_makes_of_it((text, _, truth) in expressions()) {
            prop_assert_eq!(passes(&compile(&text).unwrap(), -1, 2), truth, "{}", text);
        }

        #[test]
        fn any_comparison_compiles_or_is_refused(
            text in r#"(a|b|small|name|cpu|comm|x)(\.ustring)?(==|!=|<|>=|&|~)(-?[0-9]{1,20}|0x[0-9a-f]{1,16}|"\PC{0,70}")"#,
        ) {
            prop_assert!(compile(&text).map_or(true, |rule| rule.tests.len() == 1));
        }
    }

    #[test]
    fn a_value_of_the_wrong_type_or_range_is_refused_at_its_column() {
        let cases = [
            ("name == 3", "column 9: name is a string"),
            ("a ~ x*", "column 5: a is a number"),
            ("a > 1ms", "column 5: a takes no unit"),
            ("small == 256", "column 10: this is out of the range"),
            ("small > -1", "column 9: this is out of the range"),
        ];
        for (text, expected) in cases {
            assert!(
                matches!(compile(text), Err(Unfit::Misused(error)) if error.starts_with(expected)),
                "{text}"
            );
        }
    }
}
