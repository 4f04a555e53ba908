import java.math.BigDecimal;
import java.time.*;
import java.time.format.DateTimeFormatter;
import java.util.*;
import java.util.function.UnaryOperator;
import java.util.stream.Collectors;

/** Prints Java objects as JSON in ASCII, for tests/consumers/java.py to read. */
class Json {
    /** `open` turns a consumer's own kind of row into a map. */
    static String of(Object given, UnaryOperator<Object> open) {
        Object value = given == null ? null : open.apply(given);
        if (value instanceof BigDecimal number) return "{\"$decimal\":\"" + number + "\"}";
        if (value instanceof byte[] bytes) return "{\"$bytes\":\"" + HexFormat.of().formatHex(bytes) + "\"}";
        if (value == null || value instanceof Number || value instanceof Boolean) return String.valueOf(value);
        if (value instanceof Object[] items) value = Arrays.asList(items);
        if (value instanceof List<?> items)
            return items.stream().map(item -> of(item, open)).collect(Collectors.joining(",", "[", "]"));
        if (value instanceof Map<?, ?> map)
            return map.entrySet().stream()
                .map(entry -> of(entry.getKey(), open) + ":" + of(entry.getValue(), open))
                .collect(Collectors.joining(",", "{", "}"));
        if (value instanceof LocalDateTime time) value = DateTimeFormatter.ISO_LOCAL_DATE_TIME.format(time);
        if (value instanceof LocalTime time) value = DateTimeFormatter.ISO_LOCAL_TIME.format(time);
        StringBuilder text = new StringBuilder("\"");
        for (char c : value.toString().toCharArray())
            text.append(c < ' ' || c > '~' || c == '"' || c == '\\' ? "\\u" + HexFormat.of().toHexDigits(c) : c);
        return text + "\"";
    }
}
