//! Reading JSON so that a mistyped key fails. Indexing a `Value` gives null for one.

use serde_json::Value;

/// The value of a key that must be there, even if it is null.
#[track_caller]
pub fn field<'a>(object: &'a Value, key: &str) -> &'a Value {
    let Some(value) = object.get(key) else {
        panic!("no `{key}` in {object}");
    };
    value
}

/// The elements of what must be an array.
#[track_caller]
pub fn items(array: &Value) -> std::slice::Iter<'_, Value> {
    let Some(array) = array.as_array() else {
        panic!("{array} is no array");
    };
    array.iter()
}

#[track_caller]
pub fn text(string: &Value) -> &str {
    let Some(text) = string.as_str() else {
        panic!("{string} is no string");
    };
    text
}

#[track_caller]
pub fn number(number: &Value) -> f64 {
    let Some(value) = number.as_f64() else {
        panic!("{number} is no number");
    };
    value
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    #[should_panic(expected = "null is no array")]
    fn a_mistyped_key_is_no_empty_list() {
        let _ = items(&json!({"failures": []})["failurs"]);
    }

    #[test]
    #[should_panic(expected = "no `eror`")]
    fn a_mistyped_key_is_not_null() {
        field(&json!({"error": null}), "eror");
    }
}
