//! The mangled names are those that `c++filt` reads as the functions named beside them.

use super::*;

/// `shop::Cart::total(int, double)` and `shop::Cart::total()`.
const TOTALS: [&str; 2] = ["_ZN4shop4Cart5totalEid", "_ZN4shop4Cart5totalEv"];
/// `push<int>(int)` and `push<long>(long)`.
const PUSHES: [&str; 2] = ["_Z4pushIiEvT_", "_Z4pushIlEvT_"];

impl Symbols for Symbol<&str> {
    fn each(&self, visit: &mut dyn FnMut(Symbol<&str>)) -> Result<()> {
        visit(self.clone());
        Ok(())
    }
}

/// Functions at the addresses 0x10, 0x20 and so on.
fn file<'a>(names: &[&'a str]) -> Vec<Symbol<&'a str>> {
    let symbol =
        |(index, &name): (u64, _)| Symbol { address: index * 0x10, name, size: 8, ..Symbol::default() };
    (1..).zip(names).map(symbol).collect()
}

fn all(names: &[&str], wanted: &str) -> Vec<String> {
    let found = lookup(&file(names), wanted).unwrap().all().unwrap_or_default();
    found.into_iter().map(|symbol| symbol.name).collect()
}

fn best(names: &[&str], wanted: &str) -> Result<String, Unresolved> {
    lookup(&file(names), wanted).unwrap().best().map(|symbol| symbol.name)
}

#[test]
fn a_name_finds_its_only_function_whether_one_or_all_are_wanted() {
    let cases = [
        ("f", "f.isra.0"),
        ("f", "f.constprop.0.isra.0"),
        ("f", "f.part.0"),
        ("f.part.0", "f.part.0"),
        ("memcpy", "memcpy@@GLIBC_2.14"),
        ("shop::Cart::total", TOTALS[0]),
        ("shop::Cart::total", "_ZN4shop4Cart5totalEid.lto_priv.0"),
        (TOTALS[0], "_ZN4shop4Cart5totalEid.isra.0"),
        ("shop::Cart::operator+", "_ZN4shop4CartplEi"),
        ("push", PUSHES[0]),
        ("push<int>", PUSHES[0]),
        ("db::query", "_ZN2db5query17h0123456789abcdefE.llvm.123"),
        ("main.Sum", "main.Sum[go.shape.int]"),
        ("main.(*Tree).Insert", "main.(*Tree).Insert"),
        ("main.coldStart", "main.coldStart"),
    ];
    for (wanted, symbol) in cases {
        let names = ["f2", symbol, "f.cold", "main.main"];
        assert_eq!(all(&names, wanted), [symbol], "{wanted}");
        assert_eq!(best(&names, wanted), Ok(symbol.into()), "{wanted}");
    }
}

#[test]
fn all_takes_the_copies_too_and_best_takes_the_original() {
    let names = ["f.isra.0", "f", "f.part.0", "f.cold"];
    assert_eq!(all(&names, "f"), ["f.isra.0", "f"]);
    assert_eq!(best(&names, "f"), Ok("f".into()));
}

#[test]
fn a_piece_is_taken_only_for_want_of_the_whole() {
    assert_eq!(all(&["f.part.0.constprop.0", "f.part.0.cold"], "f"), ["f.part.0.constprop.0"]);
    assert_eq!(best(&["f.part.0", "f.isra.0"], "f"), Ok("f.isra.0".into()));
}

#[test]
fn all_takes_every_overload_and_best_takes_the_one_at_an_address() {
    assert_eq!(all(&TOTALS, "shop::Cart::total"), TOTALS);
    assert_eq!(all(&PUSHES, "push"), PUSHES);
    let choices = vec!["shop::Cart::total@0x10".into(), "shop::Cart::total@0x20".into()];
    assert_eq!(best(&TOTALS, "shop::Cart::total"), Err(Unresolved::Ambiguous(choices)));
    assert_eq!(best(&TOTALS, "shop::Cart::total@0x20"), Ok(TOTALS[1].into()));
    assert_eq!(all(&TOTALS, "shop::Cart::total@0x20"), [TOTALS[1]]);
}

#[test]
fn a_mangled_name_that_exists_stands_for_that_symbol_alone() {
    assert_eq!(all(&[TOTALS[0], "_ZN4shop4Cart5totalEid.isra.0", TOTALS[1]], TOTALS[0]), [TOTALS[0]]);
}

#[test]
fn only_best_takes_an_abbreviation() {
    for (wanted, symbol) in [("Cart::total", TOTALS[0]), ("total", TOTALS[0]), ("main.f", "main.f.abi0")] {
        assert_eq!(best(&[symbol], wanted), Ok(symbol.into()));
        assert_eq!(all(&[symbol], wanted), [""; 0]);
    }
    assert_eq!(best(&[TOTALS[0]], "tal"), Err(Unresolved::Missing));
    assert_eq!(all(&["main.f.func1", "main.f"], "main.f"), ["main.f"]);
}

#[test]
fn best_prefers_last_segments_to_an_instance() {
    // `queue::push()`
    let names = [PUSHES[0], "_ZN5queue4pushEv"];
    assert_eq!(best(&names, "push"), Ok(names[1].into()));
    assert_eq!(all(&names, "push"), [names[0]]);
}

#[test]
fn a_cold_part_is_never_called_and_belongs_to_its_function() {
    let names = ["f.isra.0.cold", "f.isra.0", "f.isra.0.colder", "f.isra.0.cold.1"];
    assert_eq!(all(&names, "f.isra.0.cold"), [""; 0]);
    assert_eq!(best(&names, "f.isra.0.cold"), Ok(names[0].into()));
    assert_eq!(best(&["f.cold"], "f"), Err(Unresolved::Missing));
    let twice = vec![file(&names), file(&names)];
    let parts = cold_parts(&twice, &[lookup(&twice, "f.isra.0").unwrap().best().unwrap()]).unwrap();
    assert_eq!(parts.iter().map(|part| part.name.as_str()).collect::<Vec<_>>(), [names[0], names[3]]);
}

#[test]
fn an_ifunc_is_refused() {
    let mut symbols = file(&["memcpy@GLIBC_2.2.5", "memcpy@@GLIBC_2.14"]);
    symbols[1].is_ifunc = true;
    assert_eq!(lookup(&symbols, "memcpy").unwrap().all(), Err(Unresolved::Ifunc));
    assert_eq!(lookup(&symbols, "memcpy@0x20").unwrap().best(), Err(Unresolved::Ifunc));
}

#[test]
fn aliases_count_once_unless_their_addresses_are_hidden() {
    // The two constructors of `Cart`.
    for (address, count) in [(0x10, 1), (0, 2)] {
        let symbols =
            ["_ZN4CartC1Ev", "_ZN4CartC2Ev"].map(|name| Symbol { address, name, ..Symbol::default() });
        assert_eq!(lookup(&symbols.to_vec(), "Cart::Cart").unwrap().all().unwrap().len(), count);
    }
}

#[test]
fn a_slip_or_an_abbreviation_is_answered_with_full_names() {
    let symbols = file(&["net_tx_action", "net_rx_action.cold", "net_rx_action", TOTALS[0], TOTALS[1]]);
    let hint = |wanted| did_you_mean(&symbols, wanted).unwrap();
    assert_eq!(hint("net_rx_acton"), "; did you mean net_rx_action or net_tx_action?");
    for wanted in ["totl", "Cart::total", "shop::Crat::total"] {
        assert_eq!(hint(wanted), "; did you mean shop::Cart::total?");
    }
    assert_eq!(hint("zzz"), "");
}

#[test]
fn an_address_is_named_by_the_shortest_alias_that_holds_it() {
    let symbols = vec![file(&["__libc_read", TOTALS[0]]), file(&["read"]), file(&["peek"])];
    let names = symbols.names_at(&[0x14, 0x18, 0x20].into()).unwrap();
    assert_eq!(names, [(0x14, "read".into()), (0x20, "shop::Cart::total".into())].into());
}

#[test]
fn a_method_has_the_same_names_under_both_of_rusts_manglings() {
    let cases = [
        // `shop::Disk::sync` and `<shop::Disk>::sync`
        (
            ["_ZN4shop4Disk4sync17h0123456789abcdefE", "_RNvMCs1_4shopNtB2_4Disk4sync"],
            &["shop::Disk::sync", "<shop::Disk>::sync"][..],
        ),
        // `<shop::Disk as shop::Store>::get`
        (
            [
                "_ZN42_$LT$shop..Disk$u20$as$u20$shop..Store$GT$3get17h0123456789abcdefE",
                "_RNvXCs1_4shopNtB2_4DiskNtB2_5Store3get",
            ],
            &["shop::Disk::get", "shop::Store::get", "<shop::Disk as shop::Store>::get", "shop::Disk::g*"],
        ),
        // `shop::Cache<T>::peek` and `<shop::Cache<u8>>::peek`
        (
            ["_ZN4shop14Cache$LT$T$GT$4peek17h0123456789abcdefE", "_RNvMCs1_4shopINtB2_5CachehE4peek"],
            &["shop::Cache::peek"],
        ),
    ];
    for (symbols, names) in cases {
        for (symbol, wanted) in
            symbols.into_iter().flat_map(|symbol| names.iter().map(move |wanted| (symbol, wanted)))
        {
            assert_eq!(all(&[symbol, "get"], wanted), [symbol], "{wanted}");
            assert_eq!(best(&[symbol, "get"], wanted), Ok(symbol.into()), "{wanted}");
        }
    }
}

#[test]
fn a_glob_counts_only_where_no_function_has_that_name() {
    // `Ref::operator*()` and `Ref::operator+()`
    let names =
        ["_ZN3RefdeEv", "_ZN3RefpsEv", "tcp_v4_rcv", "tcp_v4_err.cold", "tcp_v6_rcv", "main.(*BTree).Insert"];
    assert_eq!(all(&names, "Ref::operator*"), [names[0]]);
    assert_eq!(all(&names, "tcp_v?_*"), [names[2], names[4]]);
    assert_eq!(best(&names, "*v6*"), Ok(names[4].into()));
    assert_eq!(all(&names, "main.(*Tree).Insert"), [""; 0]);
    assert_eq!(all(&names, "main.(*BTree).*"), [names[5]]);
}
