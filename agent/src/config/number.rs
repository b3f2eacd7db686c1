//! Numbers as Go spells them, in flags and in YAML.

use serde_json::{Number, Value};

/// Besides decimals there are `0x1f`, `0o17`, `017`, `0b11`, `1_000` and `1e3`.
pub fn parse(text: &str) -> Option<Value> {
    let text = text.replace('_', "").to_ascii_lowercase();
    if let Some(whole) = integer(&text) {
        return Some(whole.into());
    }
    let number = Number::from_f64(text.parse().ok()?)?;
    Some(whole_if_exact(number.into()))
}

/// kube-proxy reads YAML by way of JSON, which writes `14.0` as `14`. Helm writes a million as `1e+06`.
pub fn whole_if_exact(value: Value) -> Value {
    let float = value.as_f64().filter(|_| value.is_f64());
    let whole = float.and_then(|float| float.to_string().parse::<i64>().ok());
    whole.map_or(value, Value::from)
}

fn integer(text: &str) -> Option<i64> {
    let (sign, digits) = match text.strip_prefix('-') {
        Some(digits) => (-1, digits),
        None => (1, text.strip_prefix('+').unwrap_or(text)),
    };
    let (radix, digits) = [("0x", 16), ("0o", 8), ("0b", 2), ("0", 8)]
        .into_iter()
        .find_map(|(prefix, radix)| Some((radix, digits.strip_prefix(prefix)?)))
        .unwrap_or((10, digits));
    if digits.starts_with(['+', '-']) {
        return None;
    }
    Some(sign * i64::from_str_radix(digits, radix).ok()?)
}
