//! Checks nodes against a schema, and turns the validator's errors into diagnostics that people can read.

use std::sync::LazyLock;

use jsonschema::error::{TypeKind, ValidationErrorKind as ErrorKind};
use jsonschema::{JsonType, ValidationError, Validator};
use serde_json::{Value as Json, json};

use super::node::{Kind, Node, Scalar};
use crate::util::diagnostic::{Diagnostic, Diagnostics, nearest};

// Building a validator takes longer than the rest of a small pipeline's check. So these two are compiled into the program,
// and a validator that lists errors is built only for a file that has some.
#[jsonschema::validator(
    path = "schemas/pipeline.schema.json",
    methods = { validate = false, iter_errors = false, evaluate = false }
)]
struct CompiledPipeline;

#[jsonschema::validator(
    path = "schemas/agent.schema.json",
    methods = { validate = false, iter_errors = false, evaluate = false }
)]
struct CompiledAgent;

const PIPELINE_JSON: &str = include_str!("../../schemas/pipeline.schema.json");
const AGENT_JSON: &str = include_str!("../../schemas/agent.schema.json");

static PIPELINE: LazyLock<FileSchema> =
    LazyLock::new(|| FileSchema::new(parse(PIPELINE_JSON), "a pipeline", "pipelines"));
static AGENT: LazyLock<FileSchema> =
    LazyLock::new(|| FileSchema::new(parse(AGENT_JSON), "an agent's definition", "definitions"));
/// The schema of a map of criteria by name, which is checked alone for each row of a table.
static CRITERIA: LazyLock<FileSchema> = LazyLock::new(|| {
    let criterion = json!({"$ref": "#/definitions/Criterion"});
    let schema = json!({"definitions": parse(PIPELINE_JSON)["definitions"].take(), "additionalProperties": criterion});
    FileSchema::new(schema, "a criterion", "criteria")
});

fn parse(schema: &str) -> Json {
    serde_json::from_str(schema).expect("the generated schema is JSON")
}

/// The schema of one kind of file.
struct FileSchema {
    schema: Json,
    validator: Validator,
    /// What messages call one such file, with its article.
    singular: &'static str,
    /// What messages call several such files.
    plural: &'static str,
}

impl FileSchema {
    fn new(schema: Json, singular: &'static str, plural: &'static str) -> Self {
        let validator = jsonschema::draft7::new(&schema).expect("the generated schema is valid");
        Self { schema, validator, singular, plural }
    }
}

/// Reports what is wrong with `node`, which is at `key_path` in a pipeline, and marks each wrong value as broken.
pub fn check(node: &mut Node, key_path: &[&str], diagnostics: &mut Diagnostics) {
    let document = as_pipeline(node, key_path);
    if !CompiledPipeline::is_valid(&document) {
        report(&PIPELINE, &document, node, key_path.len(), diagnostics);
    }
}

/// Does the same as [`check`] for a whole agent definition.
pub fn check_definition(root: &mut Node, diagnostics: &mut Diagnostics) {
    let document = wrap(root, &[]);
    if !CompiledAgent::is_valid(&document) {
        report(&AGENT, &document, root, 0, diagnostics);
    }
}

/// Does the same as [`check`] for the criterion called `name`.
pub fn check_criterion(node: &mut Node, name: &str, diagnostics: &mut Diagnostics) {
    let document = wrap(node, &[name]);
    if !CRITERIA.validator.is_valid(&document) {
        report(&CRITERIA, &document, node, 1, diagnostics);
    }
}

/// Returns a pipeline that holds only `node`, and that is valid if the node is.
fn as_pipeline(node: &Node, key_path: &[&str]) -> Json {
    let mut document = wrap(node, key_path);
    if !key_path.is_empty() {
        document["version"] = json!(1);
    }
    document
}

/// Reports the errors of `node`, which lies `root_depth` levels down in `document`.
fn report(
    file_schema: &FileSchema,
    document: &Json,
    node: &mut Node,
    root_depth: usize,
    diagnostics: &mut Diagnostics,
) {
    let mut checker = Checker { file_schema, root: node, root_depth, wrong: Vec::new(), diagnostics };
    for error in file_schema.validator.iter_errors(document) {
        checker.explain(&error);
    }
    for path in checker.wrong {
        if let Some(wrong) = path.iter().try_fold(&mut *node, |node, part| node.child_mut(part)) {
            wrong.kind = Kind::Broken;
        }
    }
}

/// Wraps a node in the keys that lead to it, because a validator checks whole files.
fn wrap(node: &Node, key_path: &[&str]) -> Json {
    key_path.iter().rfold(node.to_json(Scalar::lenient), |inner, key| json!({*key: inner}))
}

struct Checker<'a> {
    file_schema: &'a FileSchema,
    root: &'a Node,
    /// How many levels of the validated document lie above `root`.
    root_depth: usize,
    /// The path from `root` to each value that has been reported.
    wrong: Vec<Vec<String>>,
    diagnostics: &'a mut Diagnostics,
}

impl Checker<'_> {
    /// Reports one of the validator's errors, unless it concerns a value outside `root` or a value that is broken.
    fn explain(&mut self, error: &ValidationError) {
        let full_path = split_pointer(error.instance_path().as_str());
        let Some(path) = full_path.get(self.root_depth..) else { return };
        let Some(node) = path.iter().try_fold(self.root, |node, part| node.child(part)) else { return };
        if node.is_broken() {
            return;
        }
        let subject = match full_path.as_slice() {
            [] => self.file_schema.singular.to_owned(),
            [.., list, item] if item.parse::<usize>().is_ok() => format!("each item of `{list}`"),
            [.., key] => format!("`{key}`"),
        };
        let text = node.text().unwrap_or_default();
        let diagnostic = match error.kind() {
            ErrorKind::AdditionalProperties { unexpected } => return self.unknown_keys(error, node, path, unexpected),
            ErrorKind::Required { property } => {
                return self.missing_key(node, property.as_str().unwrap_or_default(), &subject);
            }
            ErrorKind::AnyOf { context } => match errors_of_intended_type(error, context) {
                Some(errors) => return errors.iter().for_each(|inner| self.explain(inner)),
                None => wrong_type(error, node, &subject),
            },
            ErrorKind::Type { .. } => wrong_type(error, node, &subject),
            ErrorKind::Enum { .. } if full_path == ["version"] => Diagnostic::error(format!(
                "this evalwright reads {} of version 1, not `{text}`",
                self.file_schema.plural
            )),
            ErrorKind::Enum { options } => Diagnostic::error(format!("{subject} cannot be `{text}`"))
                .suggest(text, options.as_array().into_iter().flatten().filter_map(Json::as_str)),
            ErrorKind::Minimum { limit } => Diagnostic::error(format!("{subject} must be at least {limit}")),
            ErrorKind::Maximum { limit } => Diagnostic::error(format!("{subject} must be at most {limit}")),
            _ => Diagnostic::error(format!("{subject}: {}", error.masked())),
        };
        if !self.wrong.iter().any(|known| known == path) {
            self.diagnostics.push(diagnostic.at(&node.span));
            self.wrong.push(path.to_vec());
        }
    }

    fn unknown_keys(&mut self, error: &ValidationError, node: &Node, path: &[String], keys: &[String]) {
        let owner = error.schema_path().as_str().trim_end_matches("/additionalProperties");
        let known = self.file_schema.schema.pointer(&format!("{owner}/properties")).and_then(Json::as_object);
        for field in keys.iter().filter_map(|key| node.field(key)) {
            let diagnostic = Diagnostic::error(format!("unknown key `{}`", field.key)).at(&field.key_span);
            self.diagnostics.push(diagnostic.suggest(&field.key, known.into_iter().flat_map(|known| known.keys())));
            self.wrong.push(path.iter().chain([&field.key]).cloned().collect());
        }
    }

    fn missing_key(&mut self, node: &Node, key: &str, subject: &str) {
        // If the key is only misspelt, the error for the unknown key is enough.
        if !node.fields().iter().any(|field| nearest(&field.key, &[key]).is_some()) {
            let example = if key == "version" { "version: 1" } else { key };
            self.diagnostics.push(Diagnostic::error(format!("{subject} needs `{example}`")).at(&node.span));
        }
    }
}

/// Returns the errors of the first `anyOf` alternative whose type the value has, which is the alternative that the
/// author meant. Returns `None` if the value has the wrong type for every alternative.
fn errors_of_intended_type<'a>(
    error: &ValidationError,
    options: &'a [Vec<ValidationError<'static>>],
) -> Option<&'a [ValidationError<'static>]> {
    let mismatch = |inner: &ValidationError| {
        inner.instance_path() == error.instance_path()
            && match inner.kind() {
                ErrorKind::Type { .. } | ErrorKind::Pattern { .. } => true,
                ErrorKind::AnyOf { context } => errors_of_intended_type(inner, context).is_none(),
                _ => false,
            }
    };
    options.iter().find(|errors| !errors.iter().any(mismatch)).map(Vec::as_slice)
}

fn wrong_type(error: &ValidationError, node: &Node, subject: &str) -> Diagnostic {
    let mut expected = Vec::new();
    expected_types(error, &mut expected);
    let found = match &node.kind {
        Kind::Scalar(scalar) if scalar.value.is_null() => "empty".to_owned(),
        Kind::Scalar(scalar) if scalar.value.is_string() => format!("the text `{}`", scalar.text),
        Kind::Scalar(scalar) => format!("`{}`", scalar.text),
        Kind::List(_) => "a list".to_owned(),
        _ => "a map".to_owned(),
    };
    Diagnostic::error(format!("{subject} must be {}, not {found}", expected.join(" or ")))
}

/// Adds to `expected` the name of each type that the schema would have accepted. Templates are left out.
fn expected_types(error: &ValidationError, expected: &mut Vec<&'static str>) {
    let name = match error.kind() {
        ErrorKind::AnyOf { context } => {
            return context.iter().flatten().for_each(|inner| expected_types(inner, expected));
        }
        _ if error.schema_path().as_str().contains("/Template/") => return,
        ErrorKind::Type { kind: TypeKind::Single(JsonType::Array) } => "a list",
        ErrorKind::Type { kind: TypeKind::Single(JsonType::Object) } => "a map",
        ErrorKind::Type { kind: TypeKind::Single(JsonType::Integer) } => "a whole number",
        ErrorKind::Type { kind: TypeKind::Single(JsonType::Number) } => "a number",
        ErrorKind::Type { kind: TypeKind::Single(JsonType::Boolean) } => "`true`, `false`",
        ErrorKind::Type { .. } => "text",
        _ => return,
    };
    if !expected.contains(&name) {
        expected.push(name);
    }
}

/// Splits a JSON Pointer into its unescaped parts.
fn split_pointer(text: &str) -> Vec<String> {
    text.split('/').skip(1).map(|part| part.replace("~1", "/").replace("~0", "~")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::manifest::scope::from_json;
    use crate::util::diagnostic::{Source, Span};

    #[test]
    fn a_sound_part_of_a_pipeline_passes_the_compiled_validator() {
        let span = Span::new(&Source::new("evalwright.yaml".as_ref(), ""), 0..0);
        let is_valid = |key_path: &[&str], part: Json| {
            CompiledPipeline::is_valid(&as_pipeline(&from_json(&part, &span), key_path))
        };
        assert!(is_valid(&["steps", "main", "eval"], json!({"attempts": 2})));
        assert!(is_valid(&["steps", "bar", "gate"], json!({"of": "main", "threshold": {"min": 0.5}})));
        assert!(is_valid(&["datasets", "all"], json!({"path": "tasks"})));
        assert!(!is_valid(&["steps", "main", "eval"], json!({"attempts": "many"})));
    }
}
