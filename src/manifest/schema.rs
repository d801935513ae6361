//! Generates the JSON Schemas of pipelines and of agent definitions from their types. Files are checked against the copies
//! in `schemas/`, which a test keeps equal to these.

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value as Json, json};

use super::spec::Pipeline;
use crate::agent::definition::Definition;

/// Matches text that contains a template.
pub const TEMPLATE_PATTERN: &str = r"\{[{%]";

/// The keys within these fields decide the pipeline's structure, so a template cannot stand for a whole field.
const STRUCTURAL_FIELDS: [&str; 5] = ["eval", "score", "gate", "export", "matrix"];

/// Generates a type's schema in draft 7, which all editors support.
fn generate<T: JsonSchema>() -> Json {
    let mut schema = SchemaSettings::draft07().into_generator().into_root_schema_for::<T>().to_value();
    loosen(&mut schema);
    schema
}

/// Adds the notes that editors and the manual show for each field.
fn documented(mut schema: Json) -> Json {
    document_fields(&mut schema);
    if let Some(definitions) = schema["definitions"].as_object_mut() {
        definitions.values_mut().for_each(document_fields);
    }
    schema
}

/// Splits each field's doc comment into a description and an example, and derives the field's default value.
fn document_fields(part: &mut Json) {
    let Some(fields) = part.get_mut("properties").and_then(Json::as_object_mut) else { return };
    for field in fields.values_mut() {
        let comment = field["description"].as_str().unwrap_or_default().to_owned();
        let (description, example) = comment.split_once("\nExample: ").unwrap_or((&comment, ""));
        // A long comment is wrapped in the source.
        let description = description.replace('\n', " ");
        let default = default_value(&description, field);
        field["description"] = description.into();
        field["examples"] = parse_yaml(example).filter(|example| !example.is_null()).into_iter().collect();
        if let Some(default) = default {
            field["default"] = default;
        }
    }
}

/// Returns the value that a description states after `Default:`, or `None` if the words stand for no single value.
fn default_value(description: &str, field: &Json) -> Option<Json> {
    let (_, stated) = description.rsplit_once("Default: ")?;
    let stated = stated.strip_suffix('.')?;
    // A typed field may not be null, so "none" gives a default only if the field's type has an empty value.
    match (stated, field["type"].as_str()) {
        ("none" | "all" | "any" | "the provider's usual one", Some("array")) => Some(json!([])),
        ("none", None) if may_be_list(field) => Some(json!([])),
        ("none" | "all", Some("object")) | ("the tasks' own", _) => Some(json!({})),
        ("it always runs", _) => Some(json!(true)),
        _ => {
            // An explanation may follow the value, as in "`a`, which is the first".
            let value = stated.split(", which ").next().unwrap_or(stated);
            let is_number = value.parse::<f64>().is_ok();
            let is_code_span = value.starts_with('`') && value[1..].find('`') == Some(value.len() - 2);
            if is_number || is_code_span { parse_yaml(value) } else { None }
        }
    }
}

/// Parses YAML that may be wrapped in backticks.
fn parse_yaml(text: &str) -> Option<Json> {
    serde_yaml::from_str(text.trim_matches('`')).ok()
}

fn may_be_list(field: &Json) -> bool {
    field["type"] == "array" || field["anyOf"].as_array().into_iter().flatten().any(may_be_list)
}

/// Returns the schema of an agent definition.
pub fn agent() -> Json {
    documented(generate::<Definition>())
}

/// Returns the schema of a pipeline file as it is written, before its templates are rendered.
pub fn pipeline() -> Json {
    allow_templates(documented(generate::<Pipeline>()))
}

fn allow_templates(mut schema: Json) -> Json {
    allow_template(&mut schema["properties"]["budget_usd"]);
    let definitions = schema["definitions"].as_object_mut().expect("the pipeline has named parts");
    for definition in definitions.values_mut() {
        for (name, field) in definition["properties"].as_object_mut().into_iter().flatten() {
            if !STRUCTURAL_FIELDS.contains(&name.as_str()) {
                allow_template(field);
            }
        }
        if let Some(axis) = definition.get_mut("additionalProperties").filter(|others| others.is_object()) {
            allow_template(axis);
        }
    }
    definitions.insert(
        "Template".into(),
        json!({"description": "A template that gives this value.", "type": "string", "pattern": TEMPLATE_PATTERN}),
    );
    schema
}

/// Adapts a schema from Rust's types to how people write YAML. An absent value is left out and may not be null, and
/// text needs no quotes even if it looks like a number or a boolean.
fn loosen(schema: &mut Json) {
    let Some(object) = schema.as_object_mut() else { return };
    object.shift_remove("format");
    object.shift_remove("default");
    for list in ["type", "enum", "anyOf"] {
        if let Some(Json::Array(options)) = object.get_mut(list) {
            options.retain(|option| !(option.is_null() || option == "null" || option["type"] == "null"));
        }
    }
    if let Some(only) = object.get("type").and_then(Json::as_array).filter(|types| types.len() == 1) {
        object["type"] = only[0].clone();
    }
    if object.get("type").is_some_and(|kind| kind == "string") && !object.contains_key("enum") {
        object["type"] = json!(["string", "number", "boolean"]);
    }
    for (keyword, value) in object {
        match (keyword.as_str(), value) {
            ("properties" | "definitions", Json::Object(named)) => named.values_mut().for_each(loosen),
            ("anyOf" | "allOf", Json::Array(options)) => options.iter_mut().for_each(loosen),
            ("items" | "additionalProperties", inner) => loosen(inner),
            _ => {}
        }
    }
}

/// Changes a field's schema so that it also accepts a template.
fn allow_template(field: &mut Json) {
    let Some(object) = field.as_object_mut() else { return };
    // Only a text field has several types after `loosen`, and a text field accepts templates already.
    if object.get("type").is_some_and(Json::is_array) {
        return;
    }
    let notes = ["description", "default", "examples"].into_iter().filter_map(|key| object.shift_remove_entry(key));
    let mut notes: Map<_, _> = notes.collect();
    let mut options = match object.shift_remove("anyOf") {
        Some(Json::Array(options)) => options,
        _ => vec![field.take()],
    };
    // An item of a list may be a template too.
    options.iter_mut().filter_map(|option| option.get_mut("items")).for_each(allow_template);
    options.push(json!({"$ref": "#/definitions/Template"}));
    notes.insert("anyOf".into(), options.into());
    *field = notes.into();
}
