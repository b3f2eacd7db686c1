//! Enough of PromQL to find the series that an expression reads.

tests![selectors_are_told_from_functions_labels_and_numbers];

/// The words that a list of label names follows.
const MODIFIERS: [&str; 4] = ["by", "without", "on", "ignoring"];
const OPERATORS: [&str; 4] = ["and", "or", "unless", "bool"];

/// For expressions that have no braces within strings, and no strings outside selectors.
pub fn selectors(expression: &str) -> Vec<&str> {
    let in_word = |c: char| c.is_ascii_alphanumeric() || "_:".contains(c);
    let (mut rest, mut found) = (expression, Vec::new());
    while let Some(start) = rest.find(in_word) {
        rest = &rest[start..];
        let mut end = rest.find(|c| !in_word(c)).unwrap_or(rest.len());
        let (word, after) = (&rest[..end], rest[end..].trim_start());
        let past = |bracket| rest.find(bracket).expect("a closing bracket") + 1;
        if MODIFIERS.contains(&word) {
            end = past(')');
        } else if after.starts_with('{') {
            end = past('}');
            found.push(&rest[..end]);
        } else {
            let number = word.starts_with(|c: char| c.is_ascii_digit());
            let function = after.starts_with('(') || after.starts_with("by ");
            if !(number || function || OPERATORS.contains(&word)) {
                found.push(word);
            }
        }
        rest = &rest[end..];
    }
    found
}

fn selectors_are_told_from_functions_labels_and_numbers() {
    let expression = r#"sum by (le) (rate(a{k=~"x|y", l="z"}[5m])) > bool 0.5 or on () b:c / d"#;
    assert_eq!(selectors(expression), [r#"a{k=~"x|y", l="z"}"#, "b:c", "d"]);
}
