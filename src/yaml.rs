//! Other tools' YAML files, where no value needs to remember its place.

use std::sync::Arc;

use serde_json::Value as Json;
use serde_yaml::Value as Yaml;

use crate::diagnostic::{Diagnostic, Source, Span};

/// `what` names the kind of file in an error.
pub fn to_json(source: &Arc<Source>, what: &str) -> Result<Json, Diagnostic> {
    let read = || {
        let mut yaml: Yaml = serde_yaml::from_str(&source.text)?;
        yaml.apply_merge().map(|()| convert(yaml))
    };
    read().map_err(|error| invalid(source, what, &error))
}

pub fn invalid(source: &Arc<Source>, what: &str, error: &serde_yaml::Error) -> Diagnostic {
    let at = error.location().map_or(0, |location| location.index());
    Diagnostic::error(format!("invalid {what}: {error}")).at(&Span::new(source, at..at + 1))
}

/// Tags, such as Compose's `!override`, are dropped.
fn convert(yaml: Yaml) -> Json {
    match yaml {
        Yaml::Tagged(tagged) => convert(tagged.value),
        Yaml::Sequence(items) => items.into_iter().map(convert).collect(),
        Yaml::Mapping(map) => map
            .into_iter()
            .map(|(key, value)| {
                (key.as_str().map_or_else(|| convert(key.clone()).to_string(), str::to_owned), convert(value))
            })
            .collect(),
        scalar => serde_json::to_value(scalar).unwrap_or_default(),
    }
}
