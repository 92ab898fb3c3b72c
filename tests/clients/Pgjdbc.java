import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.sql.SQLWarning;
import java.util.Arrays;
import java.util.Properties;
import org.postgresql.PGStatement;

/**
 * Usage: java Pgjdbc.java K WORD..., with the PG* variables set. Runs every habit, as a JVM is slow to start.
 * After a line "== habit" come "word|neighbour" for each row, and "! text" for each of the server's notices.
 */
public class Pgjdbc {
    static final String ONE = "SELECT ?, term FROM knn(?, ?)";
    static final String ALL = "SELECT q, term FROM unnest(?) q, knn(q, ?)";
    static int k;
    static String[] words;

    interface Habit {
        void run(Connection connection) throws SQLException;
    }

    public static void main(String[] arguments) throws SQLException {
        k = Integer.parseInt(arguments[0]);
        words = Arrays.copyOfRange(arguments, 1, arguments.length);
        run("prepare_threshold", "prepareThreshold=3", Pgjdbc::passThreshold);
        run("fetch_size", "defaultRowFetchSize=3", Pgjdbc::fetchInPages);
        run("batch", "", Pgjdbc::insertBatch);
        run("autosave", "autosave=always", Pgjdbc::goOnAfterErrors);
    }

    static void run(String name, String setting, Habit habit) throws SQLException {
        var variables = System.getenv();
        var login = new Properties();
        login.put("user", variables.get("PGUSER"));
        login.put("password", variables.get("PGPASSWORD"));
        login.put("options", variables.get("PGOPTIONS"));
        String url = String.format("jdbc:postgresql://%s:%s/%s?%s",
            variables.get("PGHOST"), variables.get("PGPORT"), variables.get("PGDATABASE"), setting);
        System.out.println("== " + name);
        try (Connection connection = DriverManager.getConnection(url, login)) {
            habit.run(connection);
        }
    }

    static void passThreshold(Connection connection) throws SQLException {
        PreparedStatement statement = connection.prepareStatement(ONE);
        for (String word : words) {
            printRows(bind(statement, word, k));
        }
        if (!statement.unwrap(PGStatement.class).isUseServerPrepare()) {
            throw new AssertionError("too few words to pass the threshold");
        }
    }

    static void fetchInPages(Connection connection) throws SQLException {
        connection.setAutoCommit(false); // or the driver ignores the fetch size
        PreparedStatement statement = connection.prepareStatement(ALL);
        statement.setArray(1, connection.createArrayOf("text", words));
        statement.setInt(2, k);
        printRows(statement);
    }

    static void insertBatch(Connection connection) throws SQLException {
        connection.createStatement().execute("CREATE TEMP TABLE found (q text, word text)");
        PreparedStatement statement = connection.prepareStatement("INSERT INTO found " + ONE);
        for (String word : words) {
            bind(statement, word, k).addBatch();
        }
        statement.executeBatch();
        printNotices(statement.getWarnings());
        printRows(connection.prepareStatement("TABLE found"));
    }

    static void goOnAfterErrors(Connection connection) throws SQLException {
        connection.setAutoCommit(false);
        PreparedStatement statement = connection.prepareStatement(ONE);
        for (String word : words) {
            try {
                bind(statement, word, -1).executeQuery();
                throw new AssertionError("a negative k was accepted");
            } catch (SQLException error) {
                if (!"22023".equals(error.getSQLState())) {
                    throw error;
                }
            }
            printRows(bind(statement, word, k));
        }
        connection.commit();
    }

    static PreparedStatement bind(PreparedStatement statement, String word, int count) throws SQLException {
        statement.setString(1, word);
        statement.setString(2, word);
        statement.setInt(3, count);
        return statement;
    }

    static void printRows(PreparedStatement statement) throws SQLException {
        try (ResultSet rows = statement.executeQuery()) {
            while (rows.next()) {
                System.out.println(rows.getString(1) + "|" + rows.getString(2));
            }
            printNotices(statement.getWarnings());
            printNotices(rows.getWarnings());
        }
    }

    static void printNotices(SQLWarning first) {
        for (SQLWarning notice = first; notice != null; notice = notice.getNextWarning()) {
            System.out.println("! " + notice.getMessage());
        }
    }
}
