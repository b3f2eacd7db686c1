//! What must hold when things go wrong.

pub fn tests() -> Vec<libtest_mimic::Trial> {
    Vec::new()
}
