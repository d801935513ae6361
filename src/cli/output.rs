//! Results go to the output stream, and all else to the error stream. A reader that has gone away, as
//! `head` does, is no error.

use std::io::{BufWriter, Write};

use serde::Serialize;

use crate::diagnostic::{Diagnostic, Diagnostics, Severity};
use crate::text;

/// More diagnostics of one severity are only counted; `--format json` has them all.
const MOST_SHOWN: usize = 100;

pub fn result(text: &str) {
    let _ = anstream::stdout().lock().write_all(text.as_bytes());
}

pub fn json(document: &impl Serialize) {
    let mut out = BufWriter::new(std::io::stdout().lock());
    if serde_json::to_writer_pretty(&mut out, document).is_ok() {
        let _ = writeln!(out).and_then(|()| out.flush());
    }
}

pub fn aside(text: &str) {
    let _ = writeln!(anstream::stderr(), "{text}");
}

pub fn warning(message: impl ToString) {
    aside(&Diagnostic::warning(message.to_string()).render());
}

/// Warnings first, so that the errors are what stays on the screen.
pub fn diagnostics(diagnostics: &Diagnostics) {
    let sorted = diagnostics.sorted();
    for (severity, noun) in [(Severity::Warning, "more warning"), (Severity::Error, "more error")] {
        let found: Vec<_> = sorted.iter().filter(|diagnostic| diagnostic.severity == severity).collect();
        for diagnostic in found.iter().take(MOST_SHOWN) {
            aside(&format!("{}\n", diagnostic.render()));
        }
        if found.len() > MOST_SHOWN {
            aside(&format!(
                "and {}; `evalwright check --format json` lists all\n",
                text::count(found.len() - MOST_SHOWN, noun)
            ));
        }
    }
}
