//! Keeps `docs/operators.md` in step with the operator table.

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/operators.md");

/// What follows this line is generated.
const MARK: &str = "<!-- Generated: ANYSHAPE_BLESS=1 cargo test -p anyshape-onnx --test docs -->";

#[test]
fn the_operator_page_is_current() {
    let page = std::fs::read_to_string(PAGE).unwrap();
    let (prose, _) = page.split_once(MARK).expect("the page has the mark");
    let current = format!("{prose}{MARK}\n\n{}\n", anyshape_onnx::operator_table().trim_end());
    if std::env::var_os("ANYSHAPE_BLESS").is_some() {
        std::fs::write(PAGE, current).unwrap();
    } else {
        assert!(page == current, "docs/operators.md is stale; see {MARK}");
    }
}
