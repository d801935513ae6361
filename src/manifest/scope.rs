//! Holds the values that a template can read, and finds where a template reads them.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, LazyLock};

use minijinja::Value;
use minijinja::value::{Enumerator, Object, Serde};
use serde_json::Value as Json;

use super::node::{Field, Kind, Node, Scalar};
use crate::util::diagnostic::Span;
use crate::util::text;

/// The maps that a template can read, such as `vars`, `env`, `git`, `matrix` and `steps`. A scope is cheap to clone.
#[derive(Clone, Default)]
pub struct Scope {
    maps: BTreeMap<&'static str, Arc<Map>>,
}

/// A map both as a node and in the template library's form. It is made when it is first read.
type Map = LazyLock<(Node, Value), Box<dyn FnOnce() -> (Node, Value) + Send>>;

impl Scope {
    /// Returns a copy of the scope that also has `map` under `name`.
    pub fn with(&self, name: &'static str, map: Node) -> Self {
        self.with_lazy(name, move || map)
    }

    /// Works like [`Self::with`] for a map that takes time to make, and that most templates never read.
    pub fn with_lazy(&self, name: &'static str, make: impl FnOnce() -> Node + Send + 'static) -> Self {
        let map = Map::new(Box::new(move || {
            let node = make();
            let value = to_value(&node);
            (node, value)
        }));
        let mut maps = self.maps.clone();
        maps.insert(name, Arc::new(map));
        Self { maps }
    }

    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.maps.keys().copied()
    }

    pub fn map(&self, name: &str) -> Option<&Node> {
        self.maps.get(name).map(|map| &map.0)
    }

    /// Returns the value at a path such as `vars.limits.high`.
    pub fn lookup(&self, path: &str) -> Option<&Node> {
        let mut parts = path.split('.');
        let map = self.map(parts.next()?)?;
        parts.try_fold(map, |node, part| node.child(part))
    }

    pub fn to_context(&self) -> Value {
        Value::from_object(self.clone())
    }
}

impl Object for Scope {
    fn get_value(self: &Arc<Self>, name: &Value) -> Option<Value> {
        self.maps.get(name.as_str()?).map(|map| map.1.clone())
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.names().map(Value::from).collect())
    }
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.names()).finish()
    }
}

/// Converts a node to the template library's form. A broken node becomes undefined.
fn to_value(node: &Node) -> Value {
    match &node.kind {
        Kind::Scalar(scalar) => Serde(&scalar.value).into(),
        Kind::List(items) => items.iter().map(to_value).collect::<Vec<_>>().into(),
        Kind::Map(fields) => Value::from_pairs(fields.iter().map(|field| (field.key.as_str(), to_value(&field.value)))),
        Kind::Broken => Value::UNDEFINED,
    }
}

/// Converts data from outside the file to a node that counts as written at `span` and is never treated as a template.
pub fn from_json(json: &Json, span: &Span) -> Node {
    let kind = match json {
        Json::Array(items) => Kind::List(items.iter().map(|item| from_json(item, span)).collect()),
        Json::Object(map) => Kind::Map(
            map.iter()
                .map(|(key, value)| Field { key: key.clone(), key_span: span.clone(), value: from_json(value, span) })
                .collect(),
        ),
        _ => {
            let text = text::plain(json);
            Kind::Scalar(Scalar { text, value: json.clone(), rendered: true })
        }
    };
    Node::new(span, kind)
}

/// One mention of `map.NAME` or `map["NAME"]` in a template.
pub struct Mention<'a> {
    pub name: &'a str,
    /// The template's text after the mention.
    pub rest: &'a str,
}

/// Finds each place where a template's code reads a name from `map`. The template library cannot be used for this,
/// because it does not report names in brackets.
pub fn mentions<'a>(template: &'a str, map: &str) -> Vec<Mention<'a>> {
    let in_code =
        |before: &str| before.rfind("{{").max(before.rfind("{%")) > before.rfind("}}").max(before.rfind("%}"));
    let mention = |(at, _)| {
        let before: &str = &template[..at];
        let after: &str = &template[at + map.len()..];
        if !in_code(before) || before.ends_with(|c: char| is_name_char(c) || c == '.') {
            return None;
        }
        if let Some(after) = after.strip_prefix('.') {
            let (name, rest) = after.split_at(after.find(|c| !is_name_char(c) && c != '-').unwrap_or(after.len()));
            return Some(Mention { name, rest });
        }
        let quotes = ['"', '\''];
        let in_brackets = after.strip_prefix('[')?.trim_start();
        let (name, rest) = in_brackets.strip_prefix(quotes)?.split_once(quotes)?;
        Some(Mention { name, rest: rest.trim_start().strip_prefix(']')? })
    };
    template.match_indices(map).filter_map(mention).collect()
}

/// Returns whether a template might read `map` in any way, whether as a whole or by name.
pub fn reads(template: &str, map: &str) -> bool {
    template.match_indices(map).any(|(at, _)| {
        !template[..at].ends_with(|c| is_name_char(c) || c == '.')
            && !template[at + map.len()..].starts_with(is_name_char)
    })
}

pub fn is_name_char(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}
