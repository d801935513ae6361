//! Typed values from [`Node`]s. Unlike a detour through JSON, this lets a text field keep `2.10`.

use serde::de::value::{Error, MapDeserializer, SeqDeserializer};
use serde::de::{Deserializer, IntoDeserializer, Visitor};
use serde::forward_to_deserialize_any;
use serde_json::Value as Json;

use super::node::{Kind, Node, Scalar};

fn convert(error: serde_json::Error) -> Error {
    serde::de::Error::custom(error)
}

impl Node {
    fn visit<'de, V: Visitor<'de>>(&'de self, read: fn(&Scalar) -> Json, visitor: V) -> Result<V::Value, Error> {
        // What is broken has been reported, and reads as left out.
        match &self.kind {
            Kind::Scalar(scalar) => read(scalar).deserialize_any(visitor).map_err(convert),
            Kind::List(items) => visitor.visit_seq(SeqDeserializer::new(items.iter().filter(|item| !item.is_broken()))),
            Kind::Map(fields) => {
                let sound = fields.iter().filter(|field| !field.value.is_broken());
                visitor.visit_map(MapDeserializer::new(sound.map(|field| (field.key.as_str(), &field.value))))
            }
            Kind::Broken => visitor.visit_unit(),
        }
    }
}

macro_rules! lenient {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            // JSON Schema counts 3.0 as an integer, so arithmetic such as `6 / 2` may give one.
            self.visit(|scalar| match scalar.lenient() {
                value if value.as_f64().is_some_and(|float| float.fract() == 0.0 && float.abs() < 1e15) => {
                    (value.as_f64().unwrap_or_default() as i64).into()
                }
                value => value,
            }, visitor)
        }
    )*};
}

impl<'de> Deserializer<'de> for &'de Node {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.visit(|scalar| scalar.value.clone(), visitor)
    }

    lenient!(deserialize_bool deserialize_u32 deserialize_u64 deserialize_f64);

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.visit(|scalar| scalar.text.as_str().into(), visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.scalar().is_some_and(|scalar| scalar.value.is_null()) {
            visitor.visit_none()
        } else {
            visitor.visit_some(self)
        }
    }

    /// A single value stands for a list of one, where the schema allows it.
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_seq(SeqDeserializer::new(self.one_or_many().iter().filter(|item| !item.is_broken())))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_enum(self.text().unwrap_or_default().into_deserializer())
    }

    forward_to_deserialize_any! {
        i8 i16 i32 i64 i128 u8 u16 u128 f32 char str bytes byte_buf unit unit_struct newtype_struct
        tuple tuple_struct map struct identifier ignored_any
    }
}

impl<'de> IntoDeserializer<'de, Error> for &'de Node {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}
