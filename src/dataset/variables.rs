//! A task's `env` tables, where a whole value of `${VAR}` or `${VAR:-default}` is read from the host.

use std::collections::{BTreeMap, BTreeSet};

use crate::diagnostic::{Diagnostic, Span};
use crate::secret::{Env, Setting, looks_secret};

#[derive(Clone, Debug, Default)]
pub struct Variables(pub BTreeMap<String, Variable>);

#[derive(Clone, Debug)]
pub struct Variable {
    pub text: String,
    pub span: Span,
}

impl Variable {
    /// The host variable that this reads, and its default.
    pub fn reference(&self) -> Option<(&str, Option<&str>)> {
        let inside = self.text.strip_prefix("${")?.strip_suffix('}')?;
        let (name, default) = inside.split_once(":-").map_or((inside, None), |(name, default)| (name, Some(default)));
        (!name.is_empty() && !name.contains(['}', ':'])).then_some((name, default))
    }
}

impl Variables {
    /// Where the host variable `name` is read.
    pub fn reader_of(&self, name: &str) -> Option<&Span> {
        self.0
            .values()
            .find(|variable| variable.reference().is_some_and(|(read, _)| read == name))
            .map(|variable| &variable.span)
    }

    /// Reads the host's variables. A secret stays a name: it is one if the pipeline `declared` it,
    /// or if it or the variable it fills is named like one. `unset` hears of each other variable
    /// that the host lacks.
    pub fn resolve(&self, declared: &BTreeSet<String>, mut unset: impl FnMut(Diagnostic)) -> Env {
        let mut env = Env::new();
        for (key, variable) in &self.0 {
            let setting = match variable.reference() {
                None => Setting::Plain(variable.text.clone()),
                Some((name, default)) => {
                    let is_secret = declared.contains(name) || looks_secret(name) || looks_secret(key);
                    match (std::env::var(name).ok(), default) {
                        // Unlike in a shell, a variable that is set but empty stays empty.
                        (Some(value), Some(_)) if value.is_empty() => Setting::Plain(value),
                        (None, Some(default)) => Setting::Plain(default.to_owned()),
                        _ if is_secret => Setting::Secret(name.to_owned()),
                        (Some(value), _) => Setting::Plain(value),
                        (None, None) => {
                            let error =
                                Diagnostic::error(format!("the host variable `{name}` is not set")).at(&variable.span);
                            unset(error.hint(format!("set it, or give a default: `${{{name}:-default}}`")));
                            continue;
                        }
                    }
                }
            };
            env.insert(key.clone(), setting);
        }
        env
    }
}
