import java.io.*;
import java.util.*;
import org.apache.kafka.connect.data.*;
import org.apache.kafka.connect.json.JsonConverter;

/** Reads lines of "key,value" in hexadecimal as a sink's worker would, and prints what the sink is handed. */
class Convert {
    public static void main(String[] arguments) throws IOException {
        JsonConverter keys = new JsonConverter(), values = new JsonConverter();
        keys.configure(Map.of("schemas.enable", arguments[0]), true);
        values.configure(Map.of("schemas.enable", arguments[0]), false);
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = input.readLine()) != null; ) {
            String[] parts = line.split(",", -1);
            System.out.println(Json.of(List.of(convert(keys, parts[0]), convert(values, parts[1])), Convert::open));
        }
    }

    static List<Object> convert(JsonConverter converter, String hex) {
        SchemaAndValue read = converter.toConnectData("t", hex.isEmpty() ? null : HexFormat.of().parseHex(hex));
        if (read.schema() != null) {
            ConnectSchema.validateValue(read.schema(), read.value());
            converter.fromConnectData("t", read.schema(), read.value());
        }
        return Arrays.asList(read.schema(), read.value());
    }

    static Object open(Object value) {
        Map<String, Object> map = new LinkedHashMap<>();
        if (value instanceof Struct struct) {
            for (Field field : struct.schema().fields()) map.put(field.name(), struct.get(field));
            return map;
        }
        if (!(value instanceof Schema schema)) return value;
        map.put("type", schema.type().getName());
        map.put("name", schema.name());
        map.put("optional", schema.isOptional());
        if (schema.type() == Schema.Type.ARRAY) map.put("items", schema.valueSchema());
        if (schema.type() == Schema.Type.STRUCT) {
            Map<String, Object> fields = new LinkedHashMap<>();
            for (Field field : schema.fields()) fields.put(field.name(), field.schema());
            map.put("fields", fields);
        }
        return map;
    }
}
