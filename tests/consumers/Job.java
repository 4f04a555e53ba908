import java.nio.charset.StandardCharsets;
import java.util.*;
import org.apache.flink.table.api.*;
import org.apache.flink.table.api.internal.TableEnvironmentInternal;
import org.apache.flink.table.operations.command.SetOperation;
import org.apache.flink.types.Row;
import org.apache.flink.util.CloseableIterator;

/** Runs the SQL script on standard input in streaming mode, and prints each query's changelog as one line. */
class Job {
    public static void main(String[] arguments) throws Exception {
        TableEnvironment tables = TableEnvironment.create(EnvironmentSettings.inStreamingMode());
        tables.getConfig().set("parallelism.default", "1").set("rest.bind-address", "127.0.0.1")
            .set("jobmanager.bind-host", "127.0.0.1").set("taskmanager.bind-host", "127.0.0.1");
        for (String statement : new String(System.in.readAllBytes(), StandardCharsets.UTF_8).split(";\n")) {
            if (statement.isBlank()) continue;
            if (statement.strip().startsWith("SELECT")) {
                List<Object> changelog = new ArrayList<>();
                try (CloseableIterator<Row> rows = tables.executeSql(statement).collect()) {
                    rows.forEachRemaining(row -> changelog.add(List.of(row.getKind().shortString(), row)));
                }
                System.out.println(Json.of(changelog, Job::open));
            } else if (((TableEnvironmentInternal) tables).getParser().parse(statement).get(0) instanceof SetOperation set) {
                // As Flink's SQL client does.
                tables.getConfig().set(set.getKey().get(), set.getValue().get());
            } else {
                tables.executeSql(statement);
            }
        }
        System.exit(0);
    }

    static Object open(Object value) {
        if (!(value instanceof Row row)) return value;
        Map<String, Object> map = new LinkedHashMap<>();
        for (String name : row.getFieldNames(true)) map.put(name, row.getField(name));
        return map;
    }
}
